"""The one path from an image, in a file or in memory, to a network's input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import arguments
from minidnn.data import decoding
from minidnn.data.decoding import MAX_PIXELS, ImageSource, pillow
from minidnn.errors import ArgumentError, ShapeError, warn

Size: TypeAlias = int | Sequence[int]

_STRIP_ROWS = 128  # bounds the temporary arrays for a large photo
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow


def read_image(
    source: ImageSource,
    *,
    size: Size | None = None,
    channels: int | None = None,
    raw: bool = False,
    depth: int | None = None,
    ground: str = "auto",
) -> NDArray[Any]:
    """Decode one image to an upright array of shape (height, width, channels).

    source: a path, bytes or a binary file, in JPEG, PNG, BMP, GIF, TIFF, WebP, PPM, AVIF
        or HEIC.
    size: an int or (height, width) to resize to, antialiased and uncropped.
    channels: 1 for grey or 3 for colour; by default, what the file holds.
    raw: for masks. Keeps palette indices, alpha and bit depth, and resizes by the nearest pixel.
    depth: how many bits of a 16-bit file are in use. At 16, the result is its high byte, as uint8.
        At 8 to 15 it is uint16, with the file's own levels; an 8-bit file is stretched to them.
        By default, the least that holds the brightest pixel if that is at most 14, else 16.
    ground: what shows through transparent pixels: "white", or "auto", which is white too, but
        black behind white strokes.

    With a data set's size, channels and `**data.reading`, the result equals what `load` gave.
    A damaged file raises `DataError`. Needs the `images` extra.
    """
    size, channels = check_shape("read_image", size, channels)
    check_reading("read_image", depth, ground)
    if arguments.flag("read_image", "raw", raw):
        pixels = decoding.decode_raw(source)
        if channels not in (None, pixels.shape[2]):
            raise ArgumentError(
                f"raw=True keeps the image's {pixels.shape[2]} channels, found channels={channels}"
            )
        return pixels if size is None else _pick_nearest(pixels, size)
    check_file_channels(channels)
    image = decoding.decode(source, size)
    if image.has_more_frames:
        warn(f"{decoding.name_of(source)}: read only the first of several frames")
    depth = depth or depth_for(image.brightest)
    pixels = conform(opaque(image, depth, ground), size, channels)
    return pixels if pixels.flags.writeable else pixels.copy()


def depth_for(brightest: int | None) -> int:
    """The depth for 16-bit pixels up to this value. Beyond 14 bits, the high byte keeps enough."""
    return 16 if brightest is None or brightest >> 14 else max(8, brightest.bit_length())


def opaque(image: decoding.Decoded, depth: int, ground: str) -> NDArray[Any]:
    """A decoded image's pixels at this depth, laid over their ground."""
    pixels, white = image.colour, 255 if depth == 16 else 2**depth - 1
    if depth == 16 and pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    elif depth < 16 and pixels.dtype == np.uint8:
        pixels = np.rint(np.arange(256) * (white / 255)).astype(np.uint16)[pixels]
    return pixels if image.alpha is None else _over_ground(pixels, image.alpha, white, ground)


def _over_ground(
    colour: NDArray[Any], alpha: NDArray[Any], white: int, ground: str
) -> NDArray[Any]:
    def over(level: int) -> NDArray[Any]:
        flat = np.empty_like(colour)
        for top in range(0, len(colour), _STRIP_ROWS):
            rows = slice(top, top + _STRIP_ROWS)
            cover = alpha[rows].astype(np.uint32)
            flat[rows] = (colour[rows] * cover + level * (255 - cover) + 127) // 255
        return flat

    flat = over(white)
    # The soft edge of a white stroke may be grey, which over white darkens by a quarter at most.
    if ground == "auto" and alpha.min() < alpha.max() and flat.min() >= 0.74 * white:
        strokes = colour[alpha[..., 0] == alpha.max()]
        return over(0) if strokes.min() >= 0.94 * white else flat
    return flat


def conform(
    array: ArrayLike, size: Size | None, channels: int | None, ground: str = "auto"
) -> NDArray[Any]:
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
    pixels = _drop_channels(pixels, channels, ground)
    if pixels.shape[:2] != (height, width):
        pixels = _resize(pixels, height, width)
    if pixels.shape[2] != channels:
        pixels = pixels.repeat(channels, axis=2)
    if dtype.kind != "f" and pixels.dtype.kind == "f":
        pixels = np.rint(pixels)
    return pixels.astype(dtype, copy=False)


def _drop_channels(pixels: NDArray[Any], channels: int, ground: str) -> NDArray[Any]:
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
        pixels = _over_ground(pixels[..., :3], pixels[..., 3:], 255, ground)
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


def check_file_channels(channels: int | None) -> None:
    if channels not in (None, 1, 3):
        raise ArgumentError(f"an image file gives 1 or 3 channels, found channels={channels}")


def check_reading(owner: str, depth: int | None, ground: str) -> None:
    if depth is not None:
        arguments.integer(owner, "depth", depth, 8, 16)
    arguments.choice(owner, "ground", ground, ("auto", "white"))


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
