"""Random networks against float64 PyTorch. Errors are relative norms, array by array.

The recording has a sketch of each array. `--pytorch=check` and the slow cases compare whole arrays.
"""

import functools
import math

import numpy as np
import pytest
from support.random_networks import random_graph, random_sequential
from support.recordings import Draws, distance, norm

import minidnn as nn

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
CLIP_NORM, CLIP_VALUE = 0.5, 0.05


def plans(count):
    def tier(seed):
        return () if seed < 10 else pytest.mark.ci if seed < 20 else pytest.mark.slow

    return [
        pytest.param(make, seed, id=f"{make.__name__}-{seed}", marks=tier(seed))
        for make in (random_sequential, random_graph)
        for seed in range(count)
    ]


def build(plan, backend):
    """With weights that no change of NumPy or of an initializer can alter."""
    net, rng = plan.build(backend), Draws(plan.seed)

    def redrawn(array):
        if array.ndim == 1:  # It started at 0 or 1.
            return array.round() + rng.uniform(-0.3, 0.3, array.shape)
        # None is near 0, since a filter of one such weight has near-ties in every batch.
        sizes = rng.uniform(0.2, 2, array.shape) / math.sqrt(math.prod(array.shape[:-1]))
        return sizes * rng.choice([-1, 1], array.shape)

    net.set_weights([np.float32(redrawn(array)) for array in net.get_weights()])
    return net


def batch(plan, number):
    return plan.batch(Draws([plan.seed, number]))


def twin_of(plan, net):
    """PyTorch's network, and a function that runs it on its next batch without a near-tie."""
    from support.torch_twin import Twin

    twin = Twin(plan, net)
    return twin, functools.partial(twin.clear_batch, functools.partial(batch, plan))


@pytest.fixture
def compare(record_property):
    """Checks lists of arrays, and records each worst error for pytest's --junitxml."""

    def compare(what, found, expected, tolerance, floors=None):
        found = found if isinstance(found, list) else [found]
        floors = floors or [1e-30] * len(expected)
        errors = [
            distance(ours, theirs) / max(norm(theirs), floor)
            for ours, theirs, floor in zip(found, expected, floors, strict=True)
        ]
        record_property(what, float(max(errors, default=0)))
        assert all(error <= tolerance for error in errors), f"{what}: {np.array(errors)}"

    return compare


def floors_for(gradients):
    """A gradient that cancels to zero, as a bias's does before batch norm, has no relative error.

    It is measured against a hundredth of the largest.
    """
    norms = list(map(norm, gradients))
    return [max(norms) / 100 if each < 1e-4 * max(norms) else 1e-30 for each in norms]


@pytest.mark.parametrize(("make", "seed"), plans(300))
def test_outputs_gradients_and_statistics(make, seed, backend, compare, pytorch):
    plan, rng = make(seed), Draws(seed)
    print(plan)
    net = build(plan, backend)
    shapes = [(plan.batch_size, *plan.outer_shape(at)) for at in plan.outputs]
    dy = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def question(torch):
        (twin, run), passes = twin_of(plan, net), []
        for training in (True, False):
            number, inputs, outputs, _ = run(training)
            seeds = [torch.tensor(array, dtype=torch.float64) for array in dy]
            gradients = torch.autograd.grad(outputs, inputs + twin.trainable, seeds)
            passes.append((training, number, outputs, twin.get_weights(), gradients))
        return passes

    for training, number, outputs, weights, gradients in pytorch(question, sketch=True):
        x, _ = batch(plan, number)
        compare("outputs", net.forward(x, training), outputs, OUTPUT_TOLERANCE)
        compare("statistics", net.get_weights(), weights, OUTPUT_TOLERANCE)
        dx = net.backward(dy)
        found = (dx if isinstance(dx, list) else [dx]) + net.get_gradients()
        compare("gradients", found, gradients, GRADIENT_TOLERANCE, floors_for(gradients))
    compare("outputs", net.predict(x), outputs, OUTPUT_TOLERANCE)


def our_optimizer(name, settings, extra):
    changes = {
        "plain": {},
        "step_decay": {"lr": nn.StepDecay(settings["lr"], 2, 0.5)},
        "cosine": {"lr": nn.CosineDecay(settings["lr"], STEPS)},
        "clip_norm": {"clip_norm": CLIP_NORM},
        "clip_value": {"clip_value": CLIP_VALUE},
    }
    return getattr(nn, name)(**settings | changes[extra])


def their_step(torch, parameters, name, settings, extra):
    """A function that takes the same step as `our_optimizer`."""
    optimizer, scheduler = getattr(torch.optim, name)(parameters, **settings), None
    if extra == "step_decay":
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    elif extra == "cosine":
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def step():
        if extra == "clip_norm":
            torch.nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        elif extra == "clip_value":
            torch.nn.utils.clip_grad_value_(parameters, CLIP_VALUE)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()

    return step


@pytest.mark.parametrize(("make", "seed"), plans(210))
def test_training_steps(make, seed, backend, compare, pytorch):
    plan = make(1000 + seed)
    print(plan)
    net = build(plan, backend)
    rule = *OPTIMIZERS[seed % len(OPTIMIZERS)], EXTRAS[seed % len(EXTRAS)]
    net.compile(our_optimizer(*rule), plan.loss_objects(), loss_weights=plan.loss_weights)
    start = [array.astype(np.float64) for array in net.get_weights()]

    def changes_in(side):
        return [after - before for after, before in zip(side.get_weights(), start, strict=True)]

    def question(torch):
        (twin, run), steps = twin_of(plan, net), []
        step = their_step(torch, twin.trainable, *rule)
        for _ in range(STEPS):
            number, _, _, loss = run(training=True)
            loss.backward()
            steps.append((number, loss, [item.grad.clone() for item in twin.trainable]))
            step()
        number, _, _, loss = run(training=False)
        return steps, changes_in(twin), number, loss

    steps, changes, last_number, last_loss = pytorch(question, sketch=True)
    for number, loss, expected in steps:
        found = net.train_step(*batch(plan, number))
        compare("loss", found, [loss], OUTPUT_TOLERANCE, [LOSS_FLOOR])
        found = net.get_gradients()
        compare("gradients", found, expected, GRADIENT_TOLERANCE, floors_for(expected))

    # float32 rounds a weight at every step, so a change below this cannot be held to the tolerance.
    rounding = STEPS * 2.0**-24 / GRADIENT_TOLERANCE
    floors = np.maximum([rounding * norm(item) for item in start], floors_for(changes))
    compare("weight changes", changes_in(net), changes, GRADIENT_TOLERANCE, list(floors))

    found = net.evaluate(*batch(plan, last_number))["loss"]
    compare("loss", found, [last_loss], OUTPUT_TOLERANCE, [LOSS_FLOOR])
