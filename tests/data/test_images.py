import io
import struct
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageFile
from support.data_files import image_bytes, noise, png_bytes, write

from minidnn.data import load, read_image
from minidnn.data.images import conform
from minidnn.errors import ArgumentError, DataError, ShapeError

RGB, GREY = noise(6, 9, 3), noise(6, 9)


def paletted(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


def test_a_path_bytes_and_a_file_give_an_array_of_ones_own(tmp_path):
    data = image_bytes(RGB)
    path = write(tmp_path / "misnamed.JPG", data)
    with path.open("rb") as file:
        for source in (path, str(path), data, bytearray(data), io.BytesIO(data), file):
            pixels = read_image(source)
            assert_array_equal(pixels, RGB, strict=True)
            assert pixels.flags.writeable
        assert not file.closed


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "PPM", "WEBP"])
def test_lossless_formats(kind):
    assert_array_equal(read_image(image_bytes(RGB, kind, lossless=True)), RGB)


# How a camera stores an upright scene for each value of the EXIF tag.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.transpose(1, 0, 2),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(RGB, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    settings = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}
    data = image_bytes(STORED[orientation], kind, exif=exif, **settings)
    for raw in (False, True):
        assert_allclose(read_image(data, raw=raw), RGB, atol=4 if kind == "JPEG" else 0)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(kind):
    deep = GREY.astype(np.uint16) * 257
    pgm = b"P5 9 6 65535 " + deep.astype(">u2").tobytes()
    data = pgm if kind == "PPM" else image_bytes(deep, kind)
    assert_array_equal(read_image(data), GREY[..., None], strict=True)
    assert_array_equal(read_image(data, raw=True), deep[..., None], strict=True)


def test_sixteen_bit_colour():
    deep = (RGB.astype(np.uint16) * 257).astype(">u2")
    data = png_bytes(9, 6, 16, 2, [row.tobytes() for row in deep])
    assert_array_equal(read_image(data), RGB)
    with pytest.raises(DataError, match="cannot keep 16 bits"):
        read_image(data, raw=True)


def test_sixteen_bit_grey_with_alpha_stays_grey():
    deep = (np.dstack([GREY, np.full_like(GREY, 255)]).astype(np.uint16) * 257).astype(">u2")
    data = png_bytes(9, 6, 16, 4, [row.tobytes() for row in deep])
    assert_array_equal(read_image(data), GREY[..., None], strict=True)


def deep_png(levels):
    height, width, channels = levels.shape
    rows = [row.tobytes() for row in levels.astype(">u2")]
    return png_bytes(width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], rows)


@pytest.mark.parametrize("top, depth", [(255, 8), (1023, 10), (4095, 12)])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bit_files_keep_their_levels(tmp_path, top, depth, channels):
    colours = 1 if channels < 3 else 3
    levels = np.random.default_rng(0).integers(0, top + 1, (2, 6, 9, colours), np.uint16)
    levels[1] //= 8
    solid = np.full((6, 9, channels - colours), 65535)
    paths = [
        write(tmp_path / name / "1.png", deep_png(np.dstack([image, solid])))
        for name, image in zip("ab", levels, strict=True)
    ]
    data = load(tmp_path)
    assert_array_equal(data.x, levels, strict=True)
    assert data.reading["depth"] == depth
    assert_array_equal(read_image(paths[1]), levels[1], strict=True)
    assert_array_equal(read_image(paths[0], depth=16), (levels[0] >> 8).astype("u1"), strict=True)


def test_one_depth_serves_a_whole_set(tmp_path):
    dark = GREY.astype(np.uint16)
    write(tmp_path / "a" / "1.png", image_bytes(dark * 16))
    other = write(tmp_path / "b" / "1.png", image_bytes(dark * 257))
    with pytest.warns(UserWarning, match="depth=12 keeps their levels"):
        assert_array_equal(load(tmp_path).x[..., 0], [GREY // 16, GREY], strict=True)
    write(other, image_bytes(GREY))
    assert_allclose(load(tmp_path).x[..., 0], [dark * 16, dark * (4095 / 255)], atol=0.5)
    write(other.with_name("2.png"), image_bytes(GREY))
    with pytest.warns(UserWarning, match="depth=12 keeps their levels"):
        assert load(tmp_path).x.dtype == np.uint8
    assert_array_equal(load(tmp_path, depth=12).x[0, ..., 0], dark * 16)


def test_white_strokes_go_over_black():
    cover = np.where(GREY > 200, 255, GREY // 2).astype(np.uint8)
    strokes = np.dstack([np.full((6, 9, 3), 255, np.uint8), cover])
    assert_array_equal(read_image(image_bytes(strokes), channels=1)[..., 0], cover)
    assert_array_equal(conform(strokes, None, 1)[..., 0], cover)
    assert read_image(image_bytes(strokes), ground="white").min() == 255
    strokes[..., :3] = 0
    assert_array_equal(read_image(image_bytes(strokes), channels=1)[..., 0], 255 - cover)


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage", b"Exif\0\0II*\0", b"Exif\0\0"])
@pytest.mark.parametrize("settings", [{}, {"dpi": (72, 72)}])
def test_broken_exif_does_not_spoil_the_pixels(exif, settings):
    data = image_bytes(RGB, "JPEG", exif=exif, **settings)
    assert_array_equal(read_image(data), read_image(image_bytes(RGB, "JPEG")))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "TIFF"])
def test_an_animation_gives_its_first_frame(tmp_path, kind):
    data = image_bytes(GREY, kind, save_all=True, append_images=[Image.fromarray(~GREY)])
    with pytest.warns(UserWarning, match="first of several frames"):
        assert_array_equal(read_image(data)[..., 0], GREY)
    for name in "ab":
        write(tmp_path / name / "1", data)
    with pytest.warns(UserWarning, match="first of several frames") as caught:
        assert_array_equal(load(tmp_path).x[..., 0], [GREY, GREY])
    assert len(caught) == 1


@pytest.mark.ci
def test_heic():
    import pillow_heif

    photo, file = Image.fromarray(RGB).resize((96, 64)), io.BytesIO()
    pillow_heif.from_pillow(photo).save(file, quality=-1, chroma=444)
    assert_allclose(read_image(file.getvalue()), np.asarray(photo), atol=3)


def test_heic_without_its_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(DataError, match="HEIC is not supported without pillow-heif"):
        read_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


def test_a_palette_gives_colours_or_raw_indices():
    colours = noise(256, 3, seed=1)
    data = image_bytes(paletted(GREY, colours))
    assert_array_equal(read_image(data), colours[GREY])
    assert_array_equal(read_image(data, raw=True), GREY[..., None], strict=True)
    assert_array_equal(read_image(data, raw=True, size=(2, 3))[..., 0], GREY[1::3, 1::3])


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_of_greys_gives_one_channel(kind):
    greys = np.arange(256, dtype=np.uint8)[::-1, None].repeat(3, axis=1)
    data = image_bytes(paletted(GREY, greys), kind, transparency=int(GREY[0, 0]))
    expected = np.where(GREY[0, 0] == GREY, 255, 255 - GREY)
    assert_array_equal(read_image(data), expected[..., None])


def test_low_bit_depths():
    mask = GREY > 127
    assert_array_equal(read_image(image_bytes(mask))[..., 0], mask * 255)
    assert_array_equal(read_image(image_bytes(mask), raw=True)[..., 0], mask * 1)
    two_bits = png_bytes(4, 1, 2, 0, [bytes([0b00011011])])
    assert read_image(two_bits).ravel().tolist() == [0, 85, 170, 255]
    assert read_image(two_bits, raw=True).ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("channels", [1, 3])
def test_alpha_is_laid_over_white(channels):
    pixels = noise(150, 4, channels + 1)
    alpha = pixels[..., -1:] / 255
    expected = np.rint(pixels[..., :-1] * alpha + 255 * (1 - alpha))
    assert_array_equal(read_image(image_bytes(pixels)), expected)


def test_cmyk():
    cmyk = Image.frombytes("CMYK", (9, 6), np.dstack([255 - RGB, 0 * GREY]).tobytes())
    assert_array_equal(read_image(image_bytes(cmyk, "TIFF")), RGB)
    assert_allclose(read_image(image_bytes(cmyk, "JPEG", quality=100)), RGB, atol=4)


def test_channels():
    assert_array_equal(read_image(image_bytes(GREY), channels=3), np.dstack([GREY] * 3))
    luma = RGB @ [0.299, 0.587, 0.114]
    assert_allclose(read_image(image_bytes(RGB), channels=1)[..., 0], luma, atol=0.51)


def test_shrinking_is_antialiased_and_uncropped():
    stripes = np.tile(np.array([0, 255], np.uint8), (90, 150))
    assert_allclose(read_image(image_bytes(stripes), size=(7, 11)), 127.5, atol=4)
    framed = np.pad(np.zeros((80, 240), np.uint8), ((0, 0), (30, 30)), constant_values=255)
    small = read_image(image_bytes(framed), size=10)
    assert small.shape == (10, 10, 1)
    assert small[:, [0, -1]].min() > 200 and small[:, 3:7].max() == 0


def test_a_large_jpeg_decoded_at_reduced_scale_is_close_to_the_full_one():
    photo = Image.fromarray(RGB).resize((1203, 801), Image.Resampling.BICUBIC)
    data = image_bytes(photo, "JPEG")
    full = Image.open(io.BytesIO(data)).resize((20, 16), Image.Resampling.BILINEAR)
    assert_allclose(read_image(data, size=(16, 20)), full, atol=3)


@pytest.mark.parametrize("pixels", [GREY, RGB, noise(6, 9, 4)])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [None, 4, (13, 5)])
def test_an_array_conforms_as_its_file_does(pixels, channels, size):
    expected = read_image(image_bytes(pixels), size=size, channels=channels)
    assert_array_equal(conform(pixels, size, channels), expected, strict=True)
    assert_array_equal(conform(pixels.tolist(), size, channels), expected)


@pytest.mark.parametrize("dtype, scale", [("f2", 1 / 255), (">f8", -1), ("u2", 257), ("i4", -9)])
def test_conform_keeps_dtype_and_scale(dtype, scale):
    pixels = (RGB.astype(float) * scale).astype(dtype)
    assert conform(pixels, (6, 9), 3) is pixels
    result = conform(pixels, 4, 1)
    assert result.dtype == dtype
    assert_allclose(result / scale, conform(RGB, 4, 1), atol=1.5)


@pytest.mark.parametrize("shape", [(5,), (0, 4), (2, 4, 4, 3), (4, 4, 2), (4, 4, 5)])
def test_conform_refuses_what_is_no_image(shape):
    with pytest.raises(ShapeError):
        conform(np.zeros(shape, np.uint8), 3, 3)


JPEG = image_bytes(noise(64, 64, 3), "JPEG")
PNG = image_bytes(RGB)
FRAME_SIZE_AT = JPEG.index(b"\xff\xc0") + 5
BROKEN = {
    "image file is truncated": JPEG[: len(JPEG) // 2],
    "header is damaged": JPEG[:4] + bytes(40),
    "too short for its 9000×9000": (
        JPEG[:FRAME_SIZE_AT] + struct.pack(">HH", 9000, 9000) + JPEG[FRAME_SIZE_AT + 4 :]
    ),
    "it is empty": b"",
    "content is none of JPEG": b"<html>404</html>",
    "it is truncated": PNG[:-30],
    "bad header checksum": PNG[:60] + bytes([PNG[60] ^ 1]) + PNG[61:],
    "rows of pixels are missing": png_bytes(4, 3, 8, 0, [b"abcd"] * 2),
    "exceed the limit": png_bytes(12_000, 12_000, 8, 0, [b"abcd"]),
    "no fixed range": image_bytes(GREY.astype(np.float32), "TIFF"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_named_with_the_cause(tmp_path, cause):
    with pytest.raises(DataError, match=rf"photo\.jpg: .*{cause}"):
        read_image(write(tmp_path / "photo.jpg", BROKEN[cause]), size=4)


def test_truncation_is_found_though_pillow_was_told_to_ignore_it(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(DataError, match="truncated"):
        read_image(JPEG[:-200])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_missing_file(tmp_path):
    with pytest.raises(DataError, match=r"absent\.png: .*No such file"):
        read_image(tmp_path / "absent.png")


@pytest.mark.parametrize(
    "arguments",
    [
        *({"size": size} for size in (0, -1, 2.0, True, "8x8", (1, 2, 3), 10**6)),
        *({"channels": channels} for channels in (0, 2, "3", True)),
        {"raw": "yes"},
        {"raw": True, "channels": 1},
        *({"source": source} for source in (None, 3, RGB, io.StringIO("text"))),
    ],
)
def test_wrong_arguments(arguments):
    with pytest.raises(ArgumentError):
        read_image(**{"source": PNG, **arguments})
