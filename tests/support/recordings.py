"""PyTorch's answers, kept in a file beside each test module so that its tests need no PyTorch.

    def test_softplus(pytorch):
        expected = pytorch(lambda torch: torch.nn.functional.softplus(torch.tensor(X).double()))

An answer is tensors, arrays, numbers and strings, in any lists and dicts. It is found again by the
test's name and its parameters other than `backend`. Draw random inputs and weights from `Draws`.
"""

import dataclasses
import functools
import itertools

import msgpack
import numpy as np
import pytest
from numpy.testing import assert_allclose

ARRAY, SKETCH = 0, 1
BUCKETS = 8


class Draws(np.random.RandomState):
    """NumPy's frozen generator, called like `default_rng`, whose streams a release may change."""

    def standard_normal(self, size, dtype=np.float64):
        return super().standard_normal(size).astype(dtype)

    def random(self, size, dtype=np.float64):
        return super().random(size).astype(dtype)

    def integers(self, low, high=None, size=None):
        return self.randint(low, high, size, np.int64)


@dataclasses.dataclass
class Sketch:
    """Stands for an array that is too large to keep: its values with random signs, in a few sums.

    The distance between two arrays' sums estimates that between the arrays (a count sketch).
    """

    shape: tuple
    norm: float
    sums: np.ndarray


@functools.cache
def _signs(rows):
    return 2 * Draws(0).integers(2, size=(rows, BUCKETS)) - 1


def _sums(array):
    rows = -(-np.size(array) // BUCKETS)
    padded = np.zeros(rows * BUCKETS)
    padded[: np.size(array)] = np.ravel(array)
    return (padded.reshape(rows, BUCKETS) * _signs(1 << rows.bit_length())[:rows]).sum(0)


def norm(expected):
    """The Euclidean norm of an array or a `Sketch`."""
    return expected.norm if isinstance(expected, Sketch) else float(np.linalg.norm(expected))


def distance(found, expected):
    """The norm of the difference between an array and an array or a `Sketch`."""
    assert np.shape(found) == expected.shape
    return norm(_sums(found) - expected.sums if isinstance(expected, Sketch) else found - expected)


def _pack(answer, sketch=False):
    def encode(item):
        array = item.detach().numpy() if hasattr(item, "detach") else np.asarray(item)
        if sketch:
            fields = array.shape, norm(array), _sums(array).astype("<f4").tobytes()
            return msgpack.ExtType(SKETCH, msgpack.packb(fields))
        fields = array.shape, array.dtype.str, array.tobytes()
        return msgpack.ExtType(ARRAY, msgpack.packb(fields))

    return msgpack.packb(answer, default=encode)


def _unpack(packed):
    def decode(code, fields):
        shape, detail, values = msgpack.unpackb(fields)
        if code == SKETCH:
            return Sketch(tuple(shape), detail, np.frombuffer(values, "<f4"))
        return np.frombuffer(values, detail).reshape(shape).copy()

    return msgpack.unpackb(packed, ext_hook=decode)


def _assert_same(live, kept, message):
    """Another CPU may round otherwise, so ask PyTorch in float64."""
    assert type(live) is type(kept), message
    if isinstance(live, Sketch):
        _assert_same(list(vars(live).values()), list(vars(kept).values()), message)
    elif isinstance(live, dict):
        _assert_same(list(live.items()), list(kept.items()), message)
    elif isinstance(live, list | tuple):
        assert len(live) == len(kept), message
        for pair in zip(live, kept, strict=True):
            _assert_same(*pair, message)
    elif isinstance(live, float | np.ndarray):
        assert np.shape(live) == np.shape(kept), message
        assert_allclose(live, kept, rtol=3e-7, atol=1e-10, err_msg=message)
    else:
        assert live == kept, message


def _ask(question):
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return question(torch)
    finally:
        torch.set_num_threads(threads)


def _name_without_backend(test):
    if not hasattr(test, "callspec"):
        return test.name
    words = test.callspec.id.split("-")
    if "backend" in test.callspec.params:
        words.remove(test.callspec.params["backend"])
    return f"{test.originalname}[{'-'.join(words)}]"


class Recording:
    """The answers for one test module. `mode` is None, to replay them, or "check" or "record"."""

    def __init__(self, module, mode):
        self.path, self.mode = module.with_suffix(".pytorch"), mode
        self.advice = f"run `pytest --pytorch=record {module}`"
        replayed = mode != "record" and self.path.exists()
        self.answers = msgpack.unpackb(self.path.read_bytes()) if replayed else {}

    def answerer(self, test):
        """The function that the `pytorch` fixture gives to this test."""
        calls = itertools.count()

        def answer(question, sketch=False):
            """With `sketch`, each array is replayed as a `Sketch`. Live answers are whole."""
            if test.get_closest_marker("slow"):  # These have too many cases to keep.
                pytest.importorskip("torch")
                return _unpack(_pack(_ask(question)))
            return self._answer(f"{_name_without_backend(test)} {next(calls)}", question, sketch)

        return answer

    def _answer(self, key, question, sketch):
        if self.mode != "record" and key not in self.answers:
            pytest.fail(f"PyTorch's answer is not recorded: {self.advice}", pytrace=False)
        if self.mode is None:
            return _unpack(self.answers[key])
        live = _ask(question)
        packed = _pack(live, sketch)
        kept = self.answers.setdefault(key, packed)
        stale = f"PyTorch now gives another answer: {self.advice}"
        message = stale if self.mode == "check" else "The answer differs between backends"
        _assert_same(_unpack(packed), _unpack(kept), message)
        return _unpack(_pack(live))

    def close(self):
        if self.mode == "record" and self.answers:
            self.path.write_bytes(msgpack.packb(dict(sorted(self.answers.items()))))
