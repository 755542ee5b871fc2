"""`load`, kept apart from the readers so that importing minidnn does not import them."""

from __future__ import annotations

import os

from minidnn.data.dataset import Dataset
from minidnn.data.images import Size, check_channels, check_flag, check_size
from minidnn.errors import ArgumentError


def load(
    source: str | os.PathLike[str],
    *,
    size: Size | None = None,
    channels: int | None = None,
    verbose: bool = True,
) -> Dataset:
    """Read a data set, given its name, its folder or its file.

    The names are "fashion-mnist-sample" and "fashion-mnist". The formats, recognised by content,
    are a folder of images for each class, IDX, CIFAR-10 binary, .npz and CSV. Images are resized
    to `size`, an int or (height, width), and converted to `channels`: 1 for grey, 3 for colour.
    With `verbose`, slow steps show a progress bar on standard error.
    """
    from pathlib import Path

    from minidnn.data import assembly, named, parts, sources

    options = parts.Options(
        check_size(size), check_channels(channels), check_flag(verbose, "verbose")
    )
    if not isinstance(source, str | os.PathLike) or source == "":
        found = repr(source) if isinstance(source, str) else type(source).__name__
        raise ArgumentError(f"expected a data set's name, a folder or a file, found {found}")
    if isinstance(source, str) and source in named.READERS:
        part = named.READERS[source](options)
    else:
        part = sources.read(Path(os.path.expanduser(os.fsdecode(source))), options)
    return assembly.assemble(part, options)
