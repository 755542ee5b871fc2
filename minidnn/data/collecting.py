"""Decoding many images or sounds to one shape, and reporting all those that cannot be read."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from minidnn.data import decoding, folders, images, sounds, storage
from minidnn.data.parts import Options, Part
from minidnn.errors import DataError, listing, warn

T = TypeVar("T")
File: TypeAlias = "Path | IO[bytes]"

DEFAULT_SIDE = 64
_MAX_LISTED = 1000
_DARK_DEPTH = 12  # The high byte keeps at most 16 levels of such a file.


@dataclass
class Listed:
    """One part's samples, found but not yet decoded."""

    origin: str
    labels: NDArray[Any]
    sources: Callable[[], Iterable[File | DataError]]  # an error stands for a missing file
    paths: list[str] | None = None
    class_names: list[str] | None = None


def decode(parts: list[Listed], kind: str, options: Options) -> Part:
    """A training part and perhaps a test part."""
    files = _Files(parts, "sound" if kind == "signal" else kind, options)
    found = _sounds(files, options) if kind == "signal" else _images(files, options)
    if files.faults:
        warn(f"{parts[0].origin}: left out {files.listed_faults()}")
    found[0].test = found[1] if found[1:] else None
    return found[0]


class _Files:
    """Passes over the files. One that fails is noted, and left out of every later pass."""

    def __init__(self, parts: list[Listed], noun: str, options: Options) -> None:
        self.parts, self._noun, self._options = parts, noun, options
        self.faults: dict[tuple[int, int], str] = {}  # by part and position

    def each(self, read: Callable[[File], T], index: int, verb: str = "Measuring") -> Iterator[T]:
        part = self.parts[index]
        title = f"{verb} {'test ' if index else ''}{self._noun}s"
        settings = {"total": len(part.labels), "unit": self._noun, "delay": verb == "Measuring"}
        with self._options.progress(title, iterable=part.sources(), **settings) as sources:
            for at, source in enumerate(sources):
                if isinstance(source, DataError):
                    self.faults[index, at] = str(source)
                elif (index, at) not in self.faults:
                    try:
                        yield read(folders.ordinary(source) if isinstance(source, Path) else source)
                    except DataError as error:
                        self.faults[index, at] = str(error)

    def decoded(self, read: Callable[[File], NDArray[Any]], **facts: Any) -> list[Part]:
        arrays = []
        for index in range(len(self.parts)):
            samples = (sample[np.newaxis] for sample in self.each(read, index, "Reading"))
            arrays.append(storage.concatenate(samples))
        if self.faults and not self._options.skip_bad:
            raise self.refusal(". To leave them out, use skip_bad=True")
        if not all(map(len, arrays)):
            raise self.refusal(", which leaves none")
        return [self._kept(index, x, facts) for index, x in enumerate(arrays)]

    def _kept(self, index: int, x: NDArray[Any], facts: dict[str, Any]) -> Part:
        part = self.parts[index]
        kept = [at for at in range(len(part.labels)) if (index, at) not in self.faults]
        paths = part.paths and [part.paths[at] for at in kept]
        return Part(part.origin, x, part.labels[kept], part.class_names, paths, **facts)

    def refusal(self, remark: str) -> DataError:
        return DataError(f"{self.parts[0].origin}: found {self.listed_faults(remark)}")

    def listed_faults(self, remark: str = "") -> str:
        faults = [fault for _, fault in sorted(self.faults.items())]
        title = f"{len(faults):,} file{'s' if faults[1:] else ''} that cannot be read{remark}"
        lines = faults[:_MAX_LISTED]
        if faults[_MAX_LISTED:]:
            lines.append(f"and {len(faults) - _MAX_LISTED:,} more")
        return f"{title}:\n  " + ";\n  ".join(lines)


def _settled(
    files: _Files, measure: Callable[[], T], read: Callable[[T], list[Part]]
) -> list[Part]:
    """Read again if a file that had a say in the common shape has turned out to be bad."""
    shape, faults = measure(), len(files.faults)
    parts = read(shape)
    if len(files.faults) > faults and (corrected := measure()) != shape:
        return read(corrected)
    return parts


def _images(files: _Files, options: Options) -> list[Part]:
    images.check_file_channels(options.channels)
    origin = files.parts[0].origin
    brightest: dict[str, int] = {}  # of each 16-bit file
    animated: dict[str, None] = {}

    def read_all(shape: tuple[tuple[int, int], int], depth: int) -> list[Part]:
        def read(file: File) -> NDArray[Any]:
            image = decoding.decode(file, shape[0])
            if image.has_more_frames:
                animated[decoding.name_of(file)] = None
            if (peak := image.brightest) is not None:
                brightest[decoding.name_of(file)] = peak
            return images.conform(images.opaque(image, depth, options.ground), *shape)

        return files.decoded(read, kind="image", reading={"depth": depth, "ground": options.ground})

    def read_at_their_depth(shape: tuple[tuple[int, int], int]) -> list[Part]:
        parts = read_all(shape, options.depth or 16)
        depth = images.depth_for(max(brightest.values(), default=None))
        usual = images.depth_for(statistics.median_low(brightest.values()) if brightest else None)
        if depth == 16 and usual <= _DARK_DEPTH and not options.depth:
            warn(
                f"{origin}: most 16-bit files use only {usual} bits, and are dark beside "
                f"{max(brightest, key=brightest.__getitem__)}. depth={usual} keeps their levels"
            )
        if depth == 16 or options.depth not in (None, 16):
            return parts
        if not options.depth and 2 * len(brightest) >= sum(len(part.x) for part in parts):
            return read_all(shape, depth)
        if not options.depth:
            warn(
                f"{origin}: {listing(list(brightest), 3)} use {depth} of their 16 bits, and are "
                f"dark beside the 8-bit files. depth={depth} keeps their levels"
            )
        return parts

    parts = _settled(files, lambda: _common_shape(files, options), read_at_their_depth)
    if animated:
        warn(f"{origin}: read only the first of several frames in {listing(list(animated))}")
    return parts


def _common_shape(files: _Files, options: Options) -> tuple[tuple[int, int], int]:
    """The size and channels for all the images, looking at no more of them than it takes."""
    size, channels = options.size, options.channels
    sizes = set()

    def probe(file: File) -> tuple[tuple[int, int] | None, int]:
        return decoding.probe(file, 0 if size else DEFAULT_SIDE)

    for index in range(len(files.parts)):
        for own_size, own_channels in files.each(probe, index):
            sizes.add(own_size)
            if not size and (own_size is None or len(sizes) > 1):
                size = DEFAULT_SIDE, DEFAULT_SIDE
            if not channels and own_channels == 3:
                channels = 3
            if size and channels:
                return size, channels
    return size or next(filter(None, sizes), (1, 1)), channels or 1


def _sounds(files: _Files, options: Options) -> list[Part]:
    if options.size:
        raise DataError(f"{files.parts[0].origin}: holds sounds, but images are asked for")

    def read_all(timing: tuple[int, int]) -> list[Part]:
        def read(file: File) -> NDArray[Any]:
            return sounds.decode(file, *timing, options.channels or 1)

        return files.decoded(read, kind="signal", sample_rate=timing[0])

    return _settled(files, lambda: _common_timing(files, options), read_all)


def _common_timing(files: _Files, options: Options) -> tuple[int, int]:
    """The rate and length for all the sounds. The test part has no say."""
    if options.sample_rate and options.length:
        return options.sample_rate, options.length
    found = list(files.each(sounds.probe, 0))
    if not found:
        raise files.refusal(", which leaves none")
    return sounds.common_timing(found, options.sample_rate, options.length, files.parts[0].origin)
