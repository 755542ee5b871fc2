"""Folders that only look like classes: masks, versions of one set, and copies of it."""

from __future__ import annotations

from collections import Counter

from minidnn.data.folders import Folder
from minidnn.data.parts import BY_FOLDER, is_annotation, is_storage, role
from minidnn.errors import DataError, listing, warn

IF_CLASSES = f"If the folders are the classes, say so with label={BY_FOLDER!r}"


def checked_classes(folder: Folder) -> list[Folder]:
    """The subfolders, once those that only look like classes are refused or warned of."""
    _check_annotations(folder)
    names = {below.name for below in folder.folders}
    classes = [below for below in folder.folders if not _is_copy(below, folder, names)]
    nested = Counter(frozenset(at.name for at in below.unwrapped().filled) for below in classes)
    for inner, count in nested.items():
        if len(inner) > 1 and count > 1 and 2 * count > len(classes):
            advice = f"If those are the classes, load {classes[0].path} alone"
            warn(
                f"{folder.path}: took {listing([below.name for below in classes])} as the classes, "
                f"but they hold the same folders, {listing(sorted(inner))}. "
                f"{'Parts belong above classes' if all(map(role, inner)) else advice}. {IF_CLASSES}"
            )
    return classes


def _check_annotations(folder: Folder) -> None:
    notes = next((below for below in folder.folders if is_annotation(below.name)), None)
    if notes is None:
        return
    others = (below for below in folder.folders if not is_annotation(below.name))
    inputs = next((at for at in others if is_storage(at.name) or _is_paired(at, notes)), None)
    if inputs is None:
        return
    message = (
        f"{folder.path}: {inputs.name!r} and {notes.name!r} look like images and their masks "
        f"or annotations, for segmentation or detection, and not like classes. {IF_CLASSES}"
    )
    if all(is_storage(below.name) for below in folder.folders):
        raise DataError(message)
    warn(message)


def _is_paired(inputs: Folder, notes: Folder) -> bool:
    """Whether most files have a namesake, as 7.jpg has in 7_mask.png. "no_mask" is a class."""
    if "mask" in inputs.name.lower():
        return False
    stems = {path.stem for path in inputs.samples}
    found = [{path.stem, path.stem.rpartition("_")[0]} & stems for path in notes.files]
    return 2 * sum(map(bool, found)) > len(found)


def _is_copy(suspect: Folder, folder: Folder, names: set[str]) -> bool:
    """Whether a subfolder is the whole set once more. Warns if it is, or may be."""
    inner = suspect.unwrapped()
    repeated = ({below.name for below in inner.filled} & names) - {suspect.name}
    if len(repeated) < max(2, len(names) / 2):
        return False
    is_copy = all((folder.path / path.relative_to(inner.path)).exists() for path in inner.below())
    verdict = "left out, as it is" if is_copy else "taken as a class, but it may be"
    warn(f"{suspect.path}: {verdict} a copy of the data set inside itself. {IF_CLASSES}")
    return is_copy
