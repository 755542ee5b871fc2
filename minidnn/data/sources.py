"""Telling from its content what a file or folder holds, and calling the reader for it."""

from pathlib import Path

from minidnn.data import npz
from minidnn.data.parts import Options, Part


def read(path: Path, options: Options) -> Part:
    return npz.read([path], options)
