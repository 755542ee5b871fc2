"""The one path from an image, in a file or in memory, to a network's input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import arguments
from minidnn.data import decoding
from minidnn.data.decoding import MAX_PIXELS, ImageSource, over_white, pillow
from minidnn.errors import ArgumentError, ShapeError

Size: TypeAlias = int | Sequence[int]

_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow


def read_image(
    source: ImageSource,
    *,
    size: Size | None = None,
    channels: int | None = None,
    raw: bool = False,
) -> NDArray[Any]:
    """Decode one image to an upright uint8 array of shape (height, width, channels).

    source: a path, bytes or a binary file, in JPEG, PNG, BMP, GIF, TIFF, WebP, PPM or AVIF.
    size: an int or (height, width) to resize to, antialiased and uncropped.
    channels: 1 for grey or 3 for colour; by default, what the file holds.
    raw: for masks. Keeps palette indices, alpha and bit depth, and resizes by the nearest pixel.

    Transparent pixels are laid over white. The result equals what `load` gives for the same file.
    A damaged file raises `DataError`. Needs the `images` extra.
    """
    size, channels = check_shape("read_image", size, channels)
    if arguments.flag("read_image", "raw", raw):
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
    size, channels = check_shape("image", size, channels)
    height, width = size or pixels.shape[:2]
    channels = channels or pixels.shape[2]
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


def check_shape(
    owner: str, size: Size | None, channels: int | None
) -> tuple[tuple[int, int] | None, int | None]:
    """The arguments `size` and `channels`, checked."""
    if channels is not None:
        channels = arguments.integer(owner, "channels", channels)
    if size is None:
        return None, channels
    height, width = arguments.sizes(owner, "size", size, 2)
    if height * width > MAX_PIXELS:
        raise ArgumentError(f"size must come to at most {MAX_PIXELS:,} pixels, found {size!r}")
    return (height, width), channels
