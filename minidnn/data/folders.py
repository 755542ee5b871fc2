"""A folder of images for each class, with or without train/ and test/ above them."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from minidnn.data import decoding, storage
from minidnn.data.images import read_image
from minidnn.data.parts import Options, Part, choose_parts, role
from minidnn.errors import DataError, listing

DEFAULT_SIDE = 64

_LITTER = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"),
    *("lost+found", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}
_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".avif", ".heic", ".heif"),
}
_NOTE_SUFFIXES = {
    *(".txt", ".md", ".rst", ".log", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".ini"),
    *(".xmp", ".aae", ".db", ".py", ".ipynb", ".html", ".docx", ".xlsx", ".url", ".lnk"),
    *(".mdnn", ".checkpoint", ".onnx"),
}
_NOTE_NAMES = {"readme", "license", "licence", "notice"}
# What `--report` writes, which may be among the photos. The first two show that it is a report.
_REPORT_MARKS = ("graph.dot", "mistakes.csv")
_REPORT_FILES = {
    *_REPORT_MARKS,
    *("history.csv", "confusion-matrix.csv", "confusion-matrix.png", "learning-curves.png"),
    *("worst-mistakes.png", "filters.png", "feature-maps.png"),
}

Samples = list[tuple[Path, str]]  # each file with its class


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """The subfolders and the files of a folder, sorted by name, without litter and reports."""
    with storage.reading(folder):
        entries = [path for path in folder.iterdir() if not _is_litter(path.name.lower())]
        if _holds_report(folder):
            entries = [path for path in entries if path.name not in _REPORT_FILES]
        entries.sort(key=lambda path: (_nfc(path.name), path.name))
        subfolders = {path: None for path in entries if path.is_dir()}
        kept = [path for path in subfolders if not _is_just_report(path)]
    return kept, [path for path in entries if path not in subfolders]


def image_files(folder: Path) -> list[Path]:
    """Every file in or below a folder that is neither litter nor a note, in a fixed order."""
    return [path for path in _walk(folder) if not _is_note(path)]


def holds_images(folder: Path) -> bool:
    return any(map(_is_image, _walk(folder)))


def own_images(folder: Path) -> list[Path]:
    return [path for path in contents(folder)[1] if _is_image(path)]


def read(root: Path, options: Options) -> Part:
    train, test = _find_samples(root)
    size, channels = _common_shape([path for path, _ in train + test], options)

    def decoded(samples: Samples, what: str) -> Part:
        with options.progress(f"Reading {what}", iterable=samples, unit="image") as bar:
            images = (read_image(path, size=size, channels=channels) for path, _ in bar)
            x = storage.concatenate(image[np.newaxis] for image in images)
        labels = np.array([label for _, label in samples])
        paths = [path.relative_to(root).as_posix() for path, _ in samples]
        return Part(str(root), x, labels, paths=paths)

    part = decoded(train, "images")
    if test:
        part.test = decoded(test, "test images")
    return part


def _find_samples(folder: Path) -> tuple[Samples, Samples]:
    """The training samples and the test samples."""
    subfolders = _subfolders(folder)
    if len(subfolders) == 1 and not own_images(subfolders[0]):
        return _find_samples(subfolders[0])  # as unpacking an archive leaves it
    # Among vehicles "train" is a class, which is told by its having images of its own.
    parts = [path for path in subfolders if role(path.name)]
    has_parts = any(holds_images(path) and not own_images(path) for path in parts)
    if not has_parts and not _are_just_parts(subfolders):
        return _classes(folder), []

    others = [path for path in subfolders if path not in parts and holds_images(path)]
    roles = {role(path.name) for path in parts}
    if others and not roles > {"train"}:
        raise DataError(
            f"{folder}: cannot tell whether {listing([path.name for path in parts + others])} are "
            "classes or parts: name the parts train and test, or load one of them alone"
        )
    chosen = choose_parts({path.name: path for path in parts + others}, str(folder))
    train = [sample for path in chosen[0] for sample in _classes(path)]
    test = [sample for path in chosen[1] for sample in _classes(path, is_test=True)]
    known = {label for _, label in train}
    for path, label in test:
        if label not in known:
            raise DataError(f"{path}: class {label!r} is only in the test part")
    return train, test


def _are_just_parts(subfolders: list[Path]) -> bool:
    names = {path.name.lower() for path in subfolders}
    return "train" in names and all(map(role, names))


def _classes(folder: Path, *, is_test: bool = False) -> Samples:
    """The samples of a folder of classes. The test part need not have any of a given class."""
    samples = []
    for subfolder in _subfolders(folder):
        label, files = _nfc(subfolder.name), image_files(subfolder)
        if label.encode(errors="replace").decode() != label:
            raise DataError(f"{folder}: the class name {label!r} is not valid Unicode: rename it")
        if not files and not is_test:
            raise DataError(f"{subfolder}: class {label!r} is empty: add images or remove it")
        samples += [(path, label) for path in files]
    if not samples:
        raise DataError(f"{folder}: is empty: expected a folder of images for each class")
    return samples


def _subfolders(folder: Path) -> list[Path]:
    """The subfolders of a folder that must have no images of its own."""
    if strays := own_images(folder):
        raise DataError(
            f"{strays[0]}: has no class: expected a folder of images for each class in {folder}"
        )
    return contents(folder)[0]


def _common_shape(files: list[Path], options: Options) -> tuple[tuple[int, int], int]:
    """The size and channels for all the images, looking at no more of them than it takes."""
    size, channels = options.size, options.channels
    sizes = set()
    with options.progress("Measuring images", iterable=files, unit="image", delay=1) as bar:
        for path in bar:
            if size and channels:
                break
            own_size, own_channels = decoding.probe(path, 0 if size else DEFAULT_SIDE)
            sizes.add(own_size)
            if not size and (own_size is None or len(sizes) > 1):
                size = DEFAULT_SIDE, DEFAULT_SIDE
            if not channels and own_channels == 3:
                channels = 3
    return size or next(filter(None, sizes)), channels or 1


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        raise DataError(f"{folder}: links back to a folder that contains it")
    subfolders, files = contents(folder)
    for path in files:
        if not path.is_file():
            raise DataError(f"{path}: is a broken link, or no ordinary file")
        yield path
    for subfolder in subfolders:
        yield from _walk(subfolder, (*above, folder.resolve()))


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.endswith("zone.identifier") or name in _LITTER


def _holds_report(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in _REPORT_MARKS)


def _is_just_report(folder: Path) -> bool:
    return _holds_report(folder) and all(
        path.name in _REPORT_FILES or _is_litter(path.name.lower()) for path in folder.iterdir()
    )


def _is_image(path: Path) -> bool:
    """Whether a file is an image, or is named as one and so must not be passed over."""
    return path.suffix.lower() in _IMAGE_SUFFIXES or _has_image_content(path)


def _is_note(path: Path) -> bool:
    named_so = path.suffix.lower() in _NOTE_SUFFIXES or path.name.lower() in _NOTE_NAMES
    return named_so and not _has_image_content(path)


def _has_image_content(path: Path) -> bool:
    if not path.is_file():
        return False
    with storage.reading(path), path.open("rb") as file:
        return decoding.image_format(file.read(32)) is not None


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)
