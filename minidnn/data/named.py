"""The data sets that `load` knows by name."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from minidnn.data import idx, npz, storage
from minidnn.data.parts import Options, Part
from minidnn.errors import DataError

SAMPLE = Path(__file__).parent / "sample" / "fashion-mnist-sample.npz"
SYSTEM_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
MAX_FILE_BYTES = 48_000_000  # no file is larger, packed or not

# SHA-256 of each file unpacked. Debian gzips them anew, so the packed bytes are not Zalando's.
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"
    ),
    "train-labels-idx1-ubyte.gz": (
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"
    ),
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def _fashion_mnist(options: Options) -> Part:
    files = [SYSTEM_FOLDER / name for name in CHECKSUMS]
    if not all(path.is_file() for path in files):
        files = [_cached(name, options) for name in CHECKSUMS]
    train = idx.read(files[:2], options)
    train.test = idx.read(files[2:], options)
    train.class_names = list(CLASS_NAMES)
    return train


READERS: dict[str, Callable[[Options], Part]] = {
    "fashion-mnist": _fashion_mnist,
    "fashion-mnist-sample": lambda options: npz.read([SAMPLE], options),
}


def _cached(name: str, options: Options) -> Path:
    """The file in the cache, downloaded first if it is missing or damaged."""
    from http.client import HTTPException

    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    path = cache / "minidnn" / "fashion-mnist" / name
    if _is_intact(path):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            partial = Path(folder, name)
            _download(URL + name, partial, options)
            if not _is_intact(partial):
                raise OSError("what arrived has the wrong checksum")
            partial.replace(path)
    except (OSError, HTTPException) as error:
        raise DataError(
            f"cannot download {URL}{name} to {path.parent} ({error}): put the file there, "
            "install Debian's dataset-fashion-mnist, or use fashion-mnist-sample"
        ) from error
    return path


def _download(url: str, path: Path, options: Options) -> None:
    from urllib.request import urlopen

    with urlopen(url, timeout=30) as response, path.open("wb") as file:
        total = getattr(response, "length", None)
        with options.progress(path.name, total=total, unit="B", unit_scale=True) as bar:
            while file.tell() <= MAX_FILE_BYTES and (data := response.read(1 << 16)):
                bar.update(file.write(data))


def _is_intact(path: Path) -> bool:
    try:
        with storage.open_stream(path) as stream:
            content = stream.read(MAX_FILE_BYTES)
    except DataError:
        return False
    return hashlib.sha256(content).hexdigest() == CHECKSUMS[path.name]
