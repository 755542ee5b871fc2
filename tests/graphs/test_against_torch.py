"""Random networks against float64 PyTorch. Errors are relative norms, array by array."""

import numpy as np
import pytest
from support.random_networks import random_graph, random_sequential

import minidnn as nn

torch = pytest.importorskip("torch")

from support.torch_twin import Twin  # noqa: E402

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
# A cross-entropy near 0 is the logarithm of a float32 near 1, so its error is absolute.
LOSS_FLOOR = 1e-2
STEPS = 4
# Adaptive rules turn a gradient of pure rounding error, such as that of a bias before batch norm,
# into a full step unless eps is large. tests/layers/test_optimizers.py covers the defaults.
EPS = 1e-2
OPTIMIZERS = [
    ("SGD", {"lr": 0.02}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.05}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True}),
    ("Adam", {"lr": 0.003, "eps": EPS}),
    ("Adam", {"lr": 0.003, "eps": EPS, "betas": (0.7, 0.9), "weight_decay": 0.05}),
    ("AdamW", {"lr": 0.003, "eps": EPS, "weight_decay": 0.3}),
    ("Adamax", {"lr": 0.003, "eps": EPS, "weight_decay": 0.02}),
    ("Adagrad", {"lr": 0.003, "eps": EPS, "lr_decay": 0.1, "weight_decay": 0.02}),
    ("RMSprop", {"lr": 0.001, "eps": EPS}),
    ("RMSprop", {"lr": 0.002, "eps": EPS, "alpha": 0.8, "momentum": 0.5, "weight_decay": 0.02}),
]
EXTRAS = ["plain", "clip_norm", "clip_value", "step_decay", "plain", "cosine", "clip_norm"]


def plans(quick, slow):
    return [
        pytest.param(
            make, seed, id=f"{make.__name__}-{seed}", marks=[pytest.mark.slow][: seed >= quick]
        )
        for make in (random_sequential, random_graph)
        for seed in range(slow)
    ]


@pytest.fixture(autouse=True)
def one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def compare(record_property):
    """Checks lists of arrays, and records each worst error for pytest's --junitxml."""

    def compare(what, found, expected, tolerance, floors=None):
        found = found if isinstance(found, list) else [found]
        expected = [item.detach().numpy() if torch.is_tensor(item) else item for item in expected]
        assert [np.shape(item) for item in found] == [item.shape for item in expected], what
        floors = floors or [1e-30] * len(expected)
        errors = [
            np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), floor)
            for ours, theirs, floor in zip(found, expected, floors, strict=True)
        ]
        record_property(what, float(max(errors, default=0)))
        assert all(error <= tolerance for error in errors), f"{what}: {np.array(errors)}"

    return compare


def floors_for(gradients):
    """A gradient that cancels to zero, as a bias's does before batch norm, has no relative error.

    It is measured against a hundredth of the largest.
    """
    norms = [float(np.linalg.norm(gradient)) for gradient in gradients]
    return [max(norms) / 100 if norm < 1e-4 * max(norms) else 1e-30 for norm in norms]


@pytest.mark.parametrize(("make", "seed"), plans(quick=20, slow=300))
def test_outputs_gradients_and_statistics(make, seed, backend, compare):
    plan, rng = make(seed), np.random.default_rng(seed)
    print(plan)
    net = plan.build(backend)
    twin = Twin(plan, net)
    for training in (True, False):
        x, _, inputs, outputs, _ = twin.clear_batch(rng, training)
        compare("outputs", net.forward(x, training), outputs, OUTPUT_TOLERANCE)
        compare("statistics", net.get_weights(), twin.get_weights(), OUTPUT_TOLERANCE)

        dy = [rng.standard_normal(tuple(output.shape), np.float32) for output in outputs]
        seeds = [torch.tensor(array, dtype=torch.float64) for array in dy]
        expected = torch.autograd.grad(outputs, inputs + twin.trainable, seeds)
        expected = [gradient.numpy() for gradient in expected]
        dx = net.backward(dy)
        found = (dx if isinstance(dx, list) else [dx]) + net.get_gradients()
        compare("gradients", found, expected, GRADIENT_TOLERANCE, floors_for(expected))
    compare("outputs", net.predict(x), outputs, OUTPUT_TOLERANCE)


def optimizer_pair(seed, parameters):
    """Ours, and a function that takes PyTorch's matching step."""
    (name, settings), extra = OPTIMIZERS[seed % len(OPTIMIZERS)], EXTRAS[seed % len(EXTRAS)]
    theirs, rate = getattr(torch.optim, name)(parameters, **settings), settings["lr"]
    schedulers, scheduler = torch.optim.lr_scheduler, None
    if extra == "step_decay":
        settings = {**settings, "lr": nn.StepDecay(rate, 2, 0.5)}
        scheduler = schedulers.StepLR(theirs, 2, 0.5)
    elif extra == "cosine":
        settings = {**settings, "lr": nn.CosineDecay(rate, STEPS)}
        scheduler = schedulers.CosineAnnealingLR(theirs, STEPS)
    elif extra != "plain":
        settings = {**settings, extra: 0.5 if extra == "clip_norm" else 0.05}

    def step():
        if extra.startswith("clip"):
            clip = getattr(torch.nn.utils, extra.replace("clip", "clip_grad") + "_")
            clip(parameters, settings[extra])
        theirs.step()
        theirs.zero_grad()
        if scheduler:
            scheduler.step()

    return getattr(nn, name)(**settings), step


@pytest.mark.parametrize(("make", "seed"), plans(quick=20, slow=210))
def test_training_steps(make, seed, backend, compare):
    plan, rng = make(1000 + seed), np.random.default_rng(seed)
    print(plan)
    net = plan.build(backend)
    twin = Twin(plan, net)
    optimizer, torch_step = optimizer_pair(seed, twin.trainable)
    net.compile(optimizer, plan.loss_objects(), loss_weights=plan.loss_weights)
    start = twin.get_weights()
    for _ in range(STEPS):
        x, y, _, _, loss = twin.clear_batch(rng, training=True)
        compare("loss", net.train_step(x, y), [loss], OUTPUT_TOLERANCE, [LOSS_FLOOR])
        loss.backward()
        expected = [item.grad.numpy() for item in twin.trainable]
        compare(
            "gradients", net.get_gradients(), expected, GRADIENT_TOLERANCE, floors_for(expected)
        )
        torch_step()

    found, expected = (
        [after - before for after, before in zip(side.get_weights(), start, strict=True)]
        for side in (net, twin)
    )
    # float32 rounds a weight at every step, so a change below this cannot be held to the tolerance.
    rounding = STEPS * 2.0**-24 / GRADIENT_TOLERANCE
    floors = np.maximum([rounding * np.linalg.norm(item) for item in start], floors_for(expected))
    compare("weight changes", found, expected, GRADIENT_TOLERANCE, list(floors))

    x, y, _, _, loss = twin.clear_batch(rng, training=False)
    compare("loss", net.evaluate(x, y)["loss"], [loss], OUTPUT_TOLERANCE, [LOSS_FLOOR])
