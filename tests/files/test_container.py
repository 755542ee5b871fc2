import collections
import enum
import struct

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.model_files import refusal, sealed

import minidnn as nn
from minidnn import serialization
from minidnn.serialization import container, values

DTYPES = st.one_of(
    hnp.boolean_dtypes(), hnp.integer_dtypes(), hnp.unsigned_integer_dtypes(), hnp.floating_dtypes()
)
LEAVES = st.one_of(
    st.sampled_from([None, True, False, "\udcff"]),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.text("aé鳥\0"),
    st.binary(),
    DTYPES.flatmap(hnp.from_dtype),
    hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=3)).map(np.transpose),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(st.text("ab") | st.integers(-9, 9), inner),
    ),
    max_leaves=8,
)


def exactly(value):
    """A form that is equal only for the same types, order and bits."""
    if isinstance(value, np.ndarray | np.generic):
        little = np.asarray(value, value.dtype.newbyteorder("<"))
        return type(value), little.dtype, little.shape, little.tobytes()
    if isinstance(value, dict):
        return dict, exactly(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def round_trip(value):
    structure, arrays = values.encode(value)
    return values.decode(memoryview(structure), memoryview(b"".join(arrays)))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def array_of(code, *shape, extension=1):
    return msgpack.packb(msgpack.ExtType(extension, code + struct.pack(f"<{len(shape)}Q", *shape)))


@pytest.mark.ci
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(VALUES)
def test_values_come_back_with_their_types(value):
    assert exactly(round_trip(value)) == exactly(value)


def test_the_bytes_are_those_of_the_specification(tmp_path):
    serialization.atomic_write(
        tmp_path / "file", *serialization.pack({"a": (np.array([[1, 2]], ">u2"), np.float32(1))})
    )
    structure = b"\x81\xa1a\x93\xc7\x00\x03" + array_of(b"u2", 1, 2) + array_of(b"f4", extension=2)
    assert (tmp_path / "file").read_bytes() == sealed(structure, b"\1\0\2\0\0\0\x80\x3f")


def test_odd_arrays_are_stored_by_value():
    odd = [np.array([0, 255], np.uint8).view(bool), np.broadcast_to(7, 2), np.arange(6)[::-3]]
    assert [array.tolist() for array in round_trip(odd)] == [[False, True], [7, 7], [5, 2]]


def test_numpy_text_and_keys_become_plain():
    found = round_trip({np.int64(1): np.str_("a"), np.str_("b"): 2})
    assert exactly(found) == exactly({1: "a", "b": 2})


@pytest.mark.parametrize(
    "value",
    [
        *({1}, 1j, 2**64, -(2**63) - 1, len, bytearray(1), {(1, 2): 0}, {None: 0}, {True: 0}),
        *(np.array(["a"]), np.array([None]), np.array([1j]), np.datetime64(0, "s")),
        np.zeros((1,) * 17),
        np.ma.masked_array([1], [True]),
        collections.Counter(),
        collections.namedtuple("Pair", "a b")(1, 2),
        enum.IntEnum("Level", "LOW").LOW,
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_is_refused_by_place(value):
    with pytest.raises(nn.ModelFileError, match=r"^notes\[1\]\['key'\] is "):
        serialization.pack({"notes": [0, {"key": value}]})


def test_what_is_packed_does_not_follow_later_changes():
    array = np.zeros(3)
    parts = serialization.pack(array)
    array += 1
    assert b"".join(parts) == b"".join(serialization.pack(np.zeros(3)))


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (nested, values.MAX_DEPTH),
        (lambda count: [None] * count, values.MAX_VALUES - 1),
        (lambda count: bytes(count), values.MAX_STRUCTURE_BYTES - 5),
    ],
    ids=["depth", "values", "bytes"],
)
def test_writing_and_reading_share_each_limit(make, most):
    assert round_trip(make(most)) == make(most)
    with pytest.raises(nn.ModelFileError, match="past the limit"):
        values.encode(make(most + 1))
    with pytest.raises(nn.ModelFileError, match="past the limit"):
        values.decode(memoryview(msgpack.packb(make(most + 1))), memoryview(b""))


@pytest.mark.parametrize("size", [190, 199, 200, 201])
def test_a_file_of_several_chunks_is_read(tmp_path, monkeypatch, size):
    monkeypatch.setattr(container, "_CHUNK_BYTES", 1 + size % 7)
    serialization.atomic_write(tmp_path / "file", *serialization.pack(b"x" * size))
    assert serialization.read(tmp_path / "file") == b"x" * size


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(nn.ModelFileError, match="nesting"):
        values.encode(loop)


def test_the_size_of_a_file_is_limited_both_ways(tmp_path, monkeypatch):
    serialization.atomic_write(tmp_path / "file", *serialization.pack(np.zeros(100)))
    monkeypatch.setattr(container, "MAX_FILE_BYTES", 800)
    with pytest.raises(nn.ModelFileError, match="limit of 800"):
        serialization.atomic_write(tmp_path / "file", *serialization.pack(np.zeros(100)))
    with pytest.raises(nn.ModelFileError, match="limit of 800"):
        serialization.read(tmp_path / "file")


MALFORMED = {
    "nothing": (sealed(b""), "ends in the middle"),
    "short list": (sealed(b"\x92\x01"), "ends in the middle"),
    "short text": (sealed(b"\xdb\xff\xff\xff\xffa"), "malformed"),
    "short bytes": (sealed(b"\xc6\xff\xff\xff\xffa"), "malformed"),
    "reserved byte": (sealed(b"\xc1"), "malformed"),
    "bad UTF-8": (sealed(b"\xa1\xff"), "malformed"),
    "two values": (sealed(b"\x01\x01"), "1 bytes that nothing uses"),
    "spare data": (sealed(b"\x01", b"abc"), "3 bytes that nothing uses"),
    "repeated key": (sealed(b"\x82\xa1a\x01\xa1a\x02"), "repeated key"),
    "list as key": (sealed(b"\x81\x90\x01"), "bad or repeated key"),
    "timestamp": (sealed(msgpack.packb(msgpack.Timestamp(1))), "unknown extension"),
    "extension": (sealed(array_of(b"f4", extension=9)), "unknown extension"),
    "stray tuple mark": (sealed(b"\x92\x01\xc7\x00\x03"), "unknown extension"),
    "object array": (sealed(array_of(b"O8", 1), bytes(8)), "bad dtype"),
    "odd shape": (sealed(array_of(b"f4\1")), "bad dtype or shape"),
    "many axes": (sealed(array_of(b"u1", *[1] * 17), b"\0"), "bad dtype or shape"),
    "scalar with axes": (sealed(array_of(b"u1", 1, extension=2), b"\0"), "bad dtype or shape"),
    "short array": (sealed(array_of(b"f4", 2), bytes(7)), "needs 8 bytes, but 7"),
    "size wraps to 0": (sealed(array_of(b"u1", 2**32, 2**32)), "needs 18,446"),
    "giant empty rows": (sealed(array_of(b"u1", 2**40, 0)), "past the limit"),
    "giant empty axis": (sealed(array_of(b"u1", 0, 2**64 - 1)), "malformed"),
    "boolean 2": (sealed(array_of(b"b1", 1), b"\2"), "booleans"),
    "structure overruns": (sealed(b"\x01", structure_length=2), "overruns"),
    "version 0": (sealed(b"\x01", version=0), "no format version 0"),
    "version 3": (sealed(b"\xc1", version=3, structure_length=99), "version 3 is newer.*upgrade"),
    "not a map": (sealed(b"\x01"), "the model: expected a map"),
    "pickle": (b"\x80\x04cos\nsystem\n." * 9, "not a minidnn model file"),
}


@pytest.mark.parametrize(("content", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_malformed_containers_are_refused(tmp_path, content, cause):
    refusal(tmp_path / "bad.mdnn", content, cause)
