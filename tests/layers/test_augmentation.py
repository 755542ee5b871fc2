"""Affine, colour, erasing and noise. test_random.py compares their draws between backends."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.motions import drawn_motions
from support.recordings import Draws

import minidnn as nn

PLANE = (9, 12)
IMAGES = Draws(0).uniform(0.1, 1, (200, *PLANE, 3)).astype(np.float32)


def augmented(layer, backend, x=IMAGES):
    return nn.Sequential([layer], x.shape[1:], backend).forward(x, training=True)


def assert_spans(values, low, high):
    """Uniform between the two: the sorted values lie near a line."""
    assert low - 1e-3 <= values.min() <= values.max() <= high + 1e-3
    assert_allclose(np.sort(values), np.linspace(low, high, len(values)), atol=(high - low) / 7)


def test_a_vertical_flip_mirrors_only_top_to_bottom(backend):
    y = augmented(nn.RandomFlip(vertical=True), backend)
    same, mirrored = ((y == item).all((1, 2, 3)) for item in (IMAGES, IMAGES[:, ::-1]))
    assert (same ^ mirrored).all()
    assert 70 < mirrored.sum() < 130


def test_a_flip_without_the_attribute_is_horizontal(backend):
    old = nn.RandomFlip()
    del old.vertical
    y = augmented(pickle.loads(pickle.dumps(old)), backend)
    assert_array_equal(y, augmented(nn.RandomFlip(), backend))


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_affine_matches_grid_sample(channels, backend, pytorch):
    x, dy = Draws(1).standard_normal((2, 3, *PLANE, channels), np.float32)
    layer = nn.RandomAffine(180, 0.2, (0.6, 1.5))
    matrices = drawn_motions([layer], PLANE, len(x))

    def question(torch):
        # PyTorch has columns first, and the image spans -1 to 1.
        halves = np.array([PLANE[1] / 2, PLANE[0] / 2, 1])
        theta = matrices[:, ::-1][:, :, [1, 0, 2]] * halves / halves[:2, None]
        images, functional = torch.tensor(x).double().requires_grad_(), torch.nn.functional
        grid = functional.affine_grid(torch.tensor(theta), (len(x), 1, *PLANE), False)
        y = functional.grid_sample(images.permute(0, 3, 1, 2), grid, align_corners=False)
        y.permute(0, 2, 3, 1).backward(torch.tensor(dy))
        return y.permute(0, 2, 3, 1).float(), images.grad.float()

    net = nn.Sequential([layer], x.shape[1:], backend)
    assert_allclose([net.forward(x, training=True), net.backward(dy)], pytorch(question), atol=2e-5)


def test_affine_draws_cover_their_ranges():
    layer = nn.RandomAffine((-10, 50), (0.25, 0.12), (0.8, 1.6))
    matrices = drawn_motions([layer], PLANE, 200)
    forward = np.linalg.inv(matrices[..., :2])
    (cosine, other_sine), (sine, other_cosine) = forward[:, ::-1, ::-1].transpose(1, 2, 0)
    assert_allclose([other_cosine, other_sine], [cosine, -sine], atol=1e-9)
    assert_spans(np.degrees(np.arctan2(sine, cosine)), -10, 50)  # Clockwise: right goes down.
    assert_spans(np.hypot(sine, cosine), 0.8, 1.6)
    down, right = np.round(forward @ matrices[..., 2:], 6)[..., 0].T
    assert (set(down), set(right)) == ({-1, 0, 1}, set(range(-3, 4)))


@pytest.mark.parametrize("x", [IMAGES[:, :, :9], IMAGES[:, 0, :9]], ids=["images", "signals"])
def test_translating_alone_blurs_nothing(x, backend):
    y = augmented(nn.RandomAffine(translate=2 / 9), backend, x)
    assert_array_equal(y, augmented(nn.RandomShift(2), backend, x))


def grey(x):
    return (x @ [0.299, 0.587, 0.114])[..., None]


BASES = {
    "brightness": lambda x: np.zeros(1),
    "contrast": lambda x: grey(x).mean((1, 2), keepdims=True),
    "saturation": grey,
}


@pytest.mark.parametrize("name", BASES)
def test_each_colour_change_blends_with_its_base(name, backend):
    base = BASES[name](IMAGES)
    before, after = IMAGES - base, augmented(nn.RandomColor(**{name: 1.2}), backend) - base
    factors = (before * after).sum((1, 2, 3)) / (before**2).sum((1, 2, 3))
    assert_allclose(after, before * factors[:, None, None, None], atol=1e-5)
    assert_spans(factors, 0, 2.2)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (255, 0), (2, -1), (4, -2.1)])
def test_colour_is_the_same_in_every_range_of_pixels(scale, offset, backend):
    x = IMAGES[:5].copy()
    x[:, 3, 4] = 0  # Centred pixels show where black is only by holding some.
    expected, factors = x, {"brightness": 1.3, "contrast": 0.6, "saturation": 1.7}
    for name, factor in factors.items():
        expected = factor * expected + (1 - factor) * BASES[name](expected)
    layer = nn.RandomColor(**{name: (factor, factor) for name, factor in factors.items()})
    assert_allclose(
        (augmented(layer, backend, x * scale + offset) - offset) / scale, expected, atol=1e-5
    )


def test_colour_of_grey_images_and_its_gradient_when_centred(backend):
    x = IMAGES[:3, ..., :1]
    y = augmented(nn.RandomColor(contrast=(0.5, 0.5), saturation=1), backend, x)
    assert_allclose(y, (x + x.mean((1, 2), keepdims=True)) / 2, atol=1e-6)
    x = IMAGES[:3, :2, :2] - 0.5
    net = nn.Sequential([nn.RandomColor(0.9, 0.5, 0.5), nn.Flatten()], x.shape[1:], backend)
    assert nn.gradient_check(net, x, np.ones((3, 12)), coordinates=36) < 1e-4


@pytest.mark.parametrize("area", [0, 0.1, 0.6, 1])
@pytest.mark.parametrize("shape", [(30, 40, 2), (400, 2)])
def test_erasing_zeroes_one_box_of_that_area(shape, area, backend):
    y = augmented(nn.RandomErase(area), backend, np.ones((60, *shape), np.float32))
    assert np.isin(y, (0, 1)).all()
    assert_array_equal(y[..., 0], y[..., 1])
    erased = (y[..., 0] == 0).reshape(60, -1, shape[-2])
    rows, columns = erased.any(2), erased.any(1)
    assert_array_equal(erased, rows[:, :, None] & columns[:, None])
    assert all((np.diff(cells, prepend=False).sum(1) <= 2).all() for cells in (rows, columns))
    assert_allclose(erased.mean((1, 2)), area, rtol=0.25)
    assert_allclose(erased.mean(), area, rtol=0.03)
    if 0 < area < 1:
        assert len({item.tobytes() for item in erased}) > 40


def test_erasing_some_samples(backend):
    y = augmented(nn.RandomErase((0.2, 0.4), p=0.25), backend)
    assert 25 < (y == 0).any((1, 2, 3)).sum() < 75


def test_noise_is_normal_and_independent(backend):
    noise = (augmented(nn.GaussianNoise(3), backend) - IMAGES) / 3
    bound = 5 / np.sqrt(noise.size)
    for value, share_below in [(-2, 0.02275), (-1, 0.15866), (0, 0.5), (1, 0.84134), (3, 0.99865)]:
        assert abs((noise < value).mean() - share_below) < bound / 2
    for first, second in [(noise[1:], noise[:-1]), (noise.ravel()[1:], noise.ravel()[:-1])]:
        assert abs((first * second).mean()) < bound


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: nn.RandomAffine(-5), None, "degrees .* at least 0"),
        (lambda: nn.RandomAffine((20, 10)), None, r"degrees must be \(least, most\)"),
        (lambda: nn.RandomAffine(translate=4), None, "translate .* at most 1"),
        (lambda: nn.RandomAffine(scale=0.2), None, r"scale must be \(least, most\), such as"),
        (lambda: nn.RandomAffine(scale=(0, 1)), None, "scale .* at least 0.001"),
        (lambda: nn.RandomAffine(5), (8, 3), "degrees must be 0 for a signal"),
        (lambda: nn.RandomColor((1, 2, 3)), None, "brightness must be a number or a pair"),
        (lambda: nn.RandomColor(saturation=0.1), (4, 4, 4), "needs 1 or 3 channels"),
        (lambda: nn.RandomErase(10), None, "area .* at most 1"),
        (lambda: nn.RandomFlip(vertical=True), (8, 3), "height, width, channels"),
        (lambda: nn.GaussianNoise(-1), None, "std .* at least 0"),
    ],
)
def test_bad_arguments(make, shape, message):
    with pytest.raises(nn.MinidnnError, match=message):
        nn.Sequential([make()], shape or (4, 4, 3), "numpy")
