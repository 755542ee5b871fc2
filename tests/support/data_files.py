"""Writers of small data files, built from each format's specification and not from our readers."""

import gzip
import io
import struct
import zlib

import numpy as np
from PIL import Image

IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def write(path, content):
    """Write bytes or UTF-8 text, gzipped if the name says so, making the folders on the way."""
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
    return path


def idx_bytes(array):
    header = bytes([0, 0, IDX_CODES[array.dtype.str[1:]], array.ndim])
    sizes = struct.pack(f">{array.ndim}I", *array.shape)
    return header + sizes + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx(folder, part, x, y, suffix=""):
    write(folder / f"{part}-labels-idx1-ubyte{suffix}", idx_bytes(np.array(y, np.uint8)))
    return write(folder / f"{part}-images-idx3-ubyte{suffix}", idx_bytes(x))


def cifar_bytes(x, y):
    return b"".join(
        bytes([label]) + b"".join(image[:, :, plane].tobytes() for plane in range(3))
        for image, label in zip(x, y, strict=True)
    )


def npz_bytes(compressed=False, **arrays):
    file = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(file, **arrays)
    return file.getvalue()


def csv_text(rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(map(str, row)) + newline for row in rows)


def image_bytes(image, kind="PNG", **settings):
    file = io.BytesIO()
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(file, kind, **settings)
    return file.getvalue()


def png_bytes(width, height, bits, colour_type, rows):
    """A PNG with right checksums, whatever its header claims."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def labels_of(dataset):
    return [dataset.class_names[label] for label in dataset.y]
