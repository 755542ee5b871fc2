"""`load`, kept apart from the readers so that importing minidnn does not import them."""

from __future__ import annotations

import os
from pathlib import Path

from minidnn import arguments
from minidnn.data.dataset import Dataset
from minidnn.data.images import Size, check_shape
from minidnn.errors import ArgumentError


def load(
    source: str | os.PathLike[str],
    *,
    size: Size | None = None,
    channels: int | None = None,
    verbose: bool = True,
) -> Dataset:
    """Read a data set, given its name, its folder or its file.

    source: "fashion-mnist-sample", "fashion-mnist" or a path. The formats, recognised by content,
        are a folder of images for each class, IDX, CIFAR-10 binary, .npz and CSV.
    size: an int or (height, width) to resize the images to. By default arrays keep their size;
        so do image files of one size up to 64×64, and all others become 64×64.
    channels: 1 for grey or 3 for colour; by default, what the source holds.
    verbose: whether slow steps show a progress bar on standard error.

    Returns a `Dataset` in the source's order, whose pixels stay on disk beyond 64 MiB. What is
    broken or ambiguous raises `DataError`, which names the file and the cause.
    """
    from minidnn.data import assembly, named, parts, sources

    size, channels = check_shape("load", size, channels)
    options = parts.Options(size, channels, arguments.flag("load", "verbose", verbose))
    if not isinstance(source, str | os.PathLike) or source == "":
        found = repr(source) if isinstance(source, str) else type(source).__name__
        raise ArgumentError(f"expected a data set's name, a folder or a file, found {found}")
    if isinstance(source, str) and source in named.READERS:
        part = named.READERS[source](options)
    else:
        part = sources.read(Path(os.path.expanduser(os.fsdecode(source))), options)
    return assembly.assemble(part, options)
