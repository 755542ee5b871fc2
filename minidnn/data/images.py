"""The one path from an image, in a file or in memory, to a network's input."""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from minidnn.errors import ArgumentError, ShapeError, import_extra

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

Size: TypeAlias = int | Sequence[int]
ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]"

MAX_PIXELS = 120_000_000
_STRIP_ROWS = 128  # bounds the temporary arrays for a large photo
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow


def read_image(
    source: ImageSource,
    *,
    size: Size | None = None,
    channels: int | None = None,
    raw: bool = False,
) -> NDArray[Any]:
    """Decode a path, bytes or a binary file to upright uint8 (height, width, channels).

    `size` is an int or (height, width); `channels` is 1 for grey or 3 for colour. Transparent
    pixels are laid over white. `raw=True`, for masks, keeps palette indices, alpha and bit depth,
    and resizes by picking the nearest pixel.
    """
    from minidnn.data import decoding

    size, channels = check_size(size), check_channels(channels)
    if check_flag(raw, "raw"):
        pixels = decoding.decode_raw(source)
        if channels not in (None, pixels.shape[2]):
            raise ArgumentError(
                f"raw=True keeps the image's {pixels.shape[2]} channels, found channels={channels}"
            )
        return pixels if size is None else _pick_nearest(pixels, size)
    if channels not in (None, 1, 3):
        raise ArgumentError(f"an image file gives 1 or 3 channels, found channels={channels}")
    pixels = conform(decoding.decode(source, size), size, channels)
    return pixels if pixels.flags.writeable else pixels.copy()


def conform(array: ArrayLike, size: Size | None, channels: int | None) -> NDArray[Any]:
    """Bring (H, W) or (H, W, C) pixels to (*size, channels), keeping their dtype and scale."""
    pixels = np.asarray(array)
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
        raise ShapeError(
            "expected an image as numbers of shape (height, width) or (height, width, channels), "
            f"found {pixels.dtype} of shape {pixels.shape}"
        )
    pixels = np.atleast_3d(pixels)
    height, width = check_size(size) or pixels.shape[:2]
    channels = check_channels(channels) or pixels.shape[2]
    if pixels.shape == (height, width, channels):
        return pixels

    dtype = pixels.dtype
    is_8_bit = dtype.kind != "f" and pixels.min() >= 0 and pixels.max() <= 255
    if is_8_bit:
        pixels = pixels.astype(np.uint8, copy=False)
    pixels = _drop_channels(pixels, channels)
    if pixels.shape[:2] != (height, width):
        pixels = _resize(pixels, height, width)
    if pixels.shape[2] != channels:
        pixels = pixels.repeat(channels, axis=2)
    if dtype.kind != "f" and pixels.dtype.kind == "f":
        pixels = np.rint(pixels)
    return pixels.astype(dtype, copy=False)


def over_white(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Lay 8-bit pixels whose last channel is alpha over a white ground."""
    flat = np.empty_like(pixels[..., :-1])
    for top in range(0, len(pixels), _STRIP_ROWS):
        strip = pixels[top : top + _STRIP_ROWS].astype(np.uint16)
        ink = (255 - strip[..., :-1]) * strip[..., -1:]
        flat[top : top + _STRIP_ROWS] = 255 - (ink + 127) // 255
    return flat


def _drop_channels(pixels: NDArray[Any], channels: int) -> NDArray[Any]:
    """RGBA to RGB and RGB to grey, as far as `channels` asks."""
    found, is_8_bit = pixels.shape[2], pixels.dtype == np.uint8
    if found == channels:
        return pixels
    if channels not in (1, 3) or found not in ((1, 3, 4) if is_8_bit else (1, 3)):
        raise ShapeError(
            f"cannot turn an image of {found} channels into one of {channels}: "
            "grey, RGB and 8-bit RGBA convert to grey or RGB"
        )
    if found == 4:
        pixels = over_white(pixels)
    if channels == 3:
        return pixels
    if is_8_bit:
        return np.atleast_3d(np.array(pillow().fromarray(pixels).convert("L")))
    return np.atleast_3d(sum(pixels[..., at] * weight for at, weight in enumerate(_LUMA)))


def _resize(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Pillow's bilinear filter widens as it shrinks, so it is antialiased and never overshoots."""
    module = pillow()
    dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
    planes = (
        module.fromarray(np.ascontiguousarray(plane, dtype)) for plane in pixels.transpose(2, 0, 1)
    )
    resized = [plane.resize((width, height), module.Resampling.BILINEAR) for plane in planes]
    return np.stack([np.asarray(plane) for plane in resized], axis=2)


def _pick_nearest(pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(pixels.shape[:2], size, strict=True)
    )
    return np.asarray(pixels[np.ix_(rows, columns)])


def pillow() -> ModuleType:
    return import_extra("PIL.Image", "images", "reading or resizing images")


def check_size(size: object) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(map(_is_count, sides)):
        raise ArgumentError(f"size must be a positive int or (height, width), found {size!r}")
    height, width = map(int, sides)
    if height * width > MAX_PIXELS:
        raise ArgumentError(f"size must come to at most {MAX_PIXELS:,} pixels, found {size!r}")
    return height, width


def check_channels(channels: int | None) -> int | None:
    if channels is not None and not _is_count(channels):
        raise ArgumentError(f"channels must be a positive int, found {channels!r}")
    return channels


def check_flag(flag: object, name: str) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, found {flag!r}")
    return bool(flag)


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0
