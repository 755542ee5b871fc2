"""Run where minidnn was installed without a C compiler."""

import warnings

import minidnn as nn


def network(backend):
    return nn.Sequential([nn.Dense(2)], (2,), backend=backend)


with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    first, second = network("auto"), network("auto")
    first.compile(nn.SGD(0.5), nn.SoftmaxCrossEntropy())
    x, y = [[1.0, 0.0], [0.0, 1.0]], [0, 1]
    first.fit(x, y, epochs=30, verbose=False)
    first.save("fallback.mdnn")
    assert nn.load("fallback.mdnn").predict(x).argmax(axis=1).tolist() == y

assert first.backend == second.backend == "numpy"
assert "avx" not in nn.available_backends()
messages = [str(warning.message) for warning in caught]
assert len(messages) == 1 and "C compiler" in messages[0], messages

try:
    network("avx")
except nn.BackendError as error:
    assert "C compiler" in str(error), error
else:
    raise AssertionError('backend="avx" raised no BackendError')
print(f"Falls back on numpy, with one warning: {messages[0]}")
