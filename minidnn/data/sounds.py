"""The one path from a sound file to a network's input. soundfile decodes, and soxr resamples."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidnn import arguments
from minidnn.data.decoding import binary_file, name_of
from minidnn.errors import DataError, MinidnnError, import_extra

SoundSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]"

MAX_LENGTH = 1 << 24
MAX_RATE = 1_000_000
_SIGNATURE = re.compile(rb"(RIF[FX]|RF64)....WAVE|fLaC|OggS|FORM....AIF[FC]|ID3[\2-\4]", re.DOTALL)
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
# libsndfile reads what there is of a file that is cut short, and only notes it in its log.
_CUT_SHORT = re.compile(r"(?:data|SSND) *: (\d+) \(should be (\d+)\)")
_UNKNOWN_BYTES = 0x7F000000  # A recorder that cannot seek back claims this many, or more.
_STEPS_PER_SECOND = 100  # in the search for the loudest stretch
_FITTING_SHARE = 0.95  # of the sounds fit in the default length
_BLOCK_VALUES = 1 << 18


def read_sound(
    source: SoundSource,
    *,
    sample_rate: int | None = None,
    length: int | None = None,
    channels: int = 1,
) -> NDArray[np.float32]:
    """Decode one sound to float32 from −1 to 1, of shape (length, channels).

    source: a path, bytes or a binary file, in WAV, FLAC, OGG, AIFF or MP3.
    sample_rate: the rate to resample to, through a low-pass filter; by default the file's.
    length: the samples to return; by default all. A shorter sound ends with silence, and of a
        longer one the loudest stretch is taken.
    channels: 1 gives the mean of the file's channels. More must be the file's own, or repeat mono.

    With a data set's rate and length, the result equals what `load` gave for the same file.
    A damaged file raises `DataError`. Needs the `sound` extra.
    """
    sample_rate, length = check_timing("read_sound", sample_rate, length)
    channels = arguments.integer("read_sound", "channels", channels, most=1024)
    return decode(source, sample_rate, length, channels)


def is_sound(head: bytes) -> bool:
    return _SIGNATURE.match(head) is not None


def probe(source: SoundSource) -> tuple[int, int]:
    """A sound's rate and length."""
    with _opened(source) as sound:
        return sound.samplerate, sound.frames


def common_timing(
    found: list[tuple[int, int]], rate: int | None, length: int | None, origin: str
) -> tuple[int, int]:
    """For sounds that `probe` found: the rate and length that are given, or else that suit most."""
    counts = Counter(own for own, _ in found)
    rate = rate or max(sorted(counts), key=counts.__getitem__)
    lengths = sorted(resampled_length(frames, own, rate) for own, frames in found)
    length = length or lengths[math.ceil(_FITTING_SHARE * len(lengths)) - 1]
    check_length(length, rate, origin)
    return rate, length


def decode(
    source: SoundSource, rate: int | None, length: int | None, channels: int
) -> NDArray[np.float32]:
    with _opened(source) as sound:
        rate = rate or sound.samplerate
        if length is None:
            length = resampled_length(sound.frames, sound.samplerate, rate)
            check_length(length, rate, name_of(source))
        if channels > 1 and sound.channels not in (1, channels):
            raise ValueError(f"it has {sound.channels} channels, and not {channels}")
        frames = min(sound.frames, resampled_length(length, rate, sound.samplerate))
        if frames < sound.frames:
            sound.seek(_loudest_start(sound, frames, channels))
        x = np.concatenate(list(_blocks(sound, frames, channels)))
        if rate != sound.samplerate:
            soxr = import_extra("soxr", "sound", "resampling sound")
            x = soxr.resample(x, sound.samplerate, rate)
    x = padded(x, length)
    x /= max(1, np.abs(x).max())  # Files of floats, and filters, may overshoot.
    return x.repeat(channels // x.shape[1], axis=1)


def padded(signal: NDArray[Any], length: int) -> NDArray[np.float32]:
    """A copy of (steps, channels), cut or filled with zeros at its end."""
    result = np.zeros((length, signal.shape[1]), np.float32)
    result[: len(signal)] = signal[:length]
    return result


def resampled_length(length: int, old_rate: int, new_rate: int) -> int:
    return -(-length * new_rate // old_rate)


def check_length(length: int, rate: int, origin: str) -> None:
    if length > MAX_LENGTH:
        raise DataError(
            f"{origin}: {length / rate:,.0f} seconds at {rate} Hz exceed the limit of "
            f"{MAX_LENGTH:,} samples: give a shorter length="
        )


def check_timing(owner: str, rate: int | None, length: int | None) -> tuple[int | None, int | None]:
    """The arguments `sample_rate` and `length`, checked."""
    return (
        None if rate is None else arguments.integer(owner, "sample_rate", rate, most=MAX_RATE),
        None if length is None else arguments.integer(owner, "length", length, most=MAX_LENGTH),
    )


def _blocks(sound: Any, frames: int, channels: int, unit: int = 1) -> Iterator[NDArray[np.float32]]:
    """The next frames, mixed down if mono is wanted, in blocks of whole units but for the last."""
    step = max(1, _BLOCK_VALUES // (sound.channels * unit)) * unit
    while frames > 0:
        block = sound.read(min(step, frames), "float32", always_2d=True)
        if len(block) < min(step, frames) and sound.format != "MP3":  # whose length is an estimate
            raise ValueError("it is truncated")
        if not np.isfinite(block).all():
            raise ValueError("it holds a value that is NaN or infinite")
        frames -= step
        yield block.mean(axis=1, keepdims=True) if channels == 1 < sound.channels else block


def _loudest_start(sound: Any, frames: int, channels: int) -> int:
    """Where the stretch with the most energy starts."""
    unit = max(1, min(sound.samplerate // _STEPS_PER_SECOND, frames))
    energies = [
        np.add.reduceat(np.square(block, dtype=np.float64).sum(axis=1), range(0, len(block), unit))
        for block in _blocks(sound, sound.frames, channels, unit)
        if len(block)
    ]
    before = np.cumsum(np.concatenate([[0], *energies]))
    units = min(-(-frames // unit), len(before) - 1)
    return int(min((before[units:] - before[:-units]).argmax() * unit, sound.frames - frames))


@contextmanager
def _opened(source: SoundSource) -> Iterator[Any]:
    """The sound, not yet decoded. Whatever fails while it is open becomes a DataError."""
    soundfile = import_extra("soundfile", "sound", "reading sound")
    try:
        with binary_file(source) as file:
            head = file.read(32)
            if not (is_sound(head) or _MP3_FRAME.match(head)):  # libsndfile knows many odd formats
                formats = "WAV, FLAC, OGG, AIFF, MP3"
                raise ValueError(f"its content is none of {formats}" if head else "it is empty")
            file.seek(0)
            with soundfile.SoundFile(file) as sound:
                _check_claims(sound)
                yield sound
    except MinidnnError:
        raise
    except (soundfile.SoundFileError, OSError, ValueError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise DataError(f"{name_of(source)}: cannot be read as sound: {cause}") from error


def _check_claims(sound: Any) -> None:
    cut = _CUT_SHORT.search(sound.extra_info)
    # A missing byte of padding loses nothing.
    is_cut = cut is not None and int(cut[2]) + 1 < int(cut[1]) < _UNKNOWN_BYTES
    if is_cut or "Junk after the last page" in sound.extra_info or sound.frames >= 1 << 62:
        raise ValueError("it is truncated, or does not state its length")
    if not sound.frames:
        raise ValueError("it holds no samples")
    if sound.samplerate > MAX_RATE:
        raise ValueError(f"its rate of {sound.samplerate:,} Hz exceeds the limit of {MAX_RATE:,}")
