import io
import pickle
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support.data_files import image_bytes, noise

import minidnn as nn

NAMES = ["ant", "bee", "cat"]


def network(shape=(6, 8, 3), end=(), outputs=3, **options):
    layers = [nn.Rescale(1 / 255), nn.Conv2D(2, 3), nn.Flatten(), nn.Dense(outputs), *end]
    return nn.Sequential(layers, shape, **{"backend": "numpy", **options})


def softmax(logits):
    powers = np.exp(logits.astype(np.float64))
    return powers / powers.sum(axis=1, keepdims=True)


def table(predictions):
    return np.array([prediction.probabilities for prediction in predictions])


def test_a_prediction_reads_as_attributes_and_as_keys(backend):
    net, x = network(backend=backend), noise(5, 6, 8, 3)
    net.class_names = NAMES
    predictions = net.classify(x)
    for prediction, expected in zip(predictions, softmax(net.predict(x)), strict=True):
        assert prediction.label == prediction["label"] == NAMES[expected.argmax()]
        assert prediction.probability == prediction["probability"] == pytest.approx(expected.max())
        np.testing.assert_allclose(prediction["probabilities"], expected, rtol=1e-5)
        assert list(dict(prediction)) == ["label", "probability", "probabilities"]
    assert pickle.loads(pickle.dumps(predictions)) == predictions
    assert predictions[0] != predictions[1]


def test_files_get_the_pixels_that_training_loaded(tmp_path):
    for index, (name, shape) in enumerate(
        [("a/1.jpg", (300, 500, 3)), ("a/2.png", (20, 9)), ("b/3.png", (33, 40, 4))]
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(noise(*shape, seed=index)).save(tmp_path / name)
    data, net = nn.data.load(tmp_path, size=(6, 8), verbose=False), network()
    assert net.classify([tmp_path / path for path in data.paths]) == net.classify(data.x)


def test_every_kind_of_source_gives_the_same_answer(tmp_path):
    net, pixels = network(), noise(20, 30, 3)
    path = tmp_path / "image.png"
    path.write_bytes(content := image_bytes(pixels))
    expected = net.classify(path)
    assert len(expected) == 1
    with path.open("rb") as file, Image.open(path) as opened:
        for source in (
            *(str(path), content, bytearray(content), io.BytesIO(content), file, opened),
            *(pixels, pixels[None], pixels.tolist(), [pixels], (path,), iter([content])),
            np.array([str(path)]),
        ):
            assert net.classify(source) == expected, type(source)
    assert net.classify([]) == net.classify(np.empty((0, 6, 8, 3))) == []


def test_a_palette_image_is_read_by_its_colours():
    net, image = network(), Image.fromarray(noise(6, 8, 3)).quantize(7)
    assert net.classify(image) == net.classify(np.asarray(image.convert("RGB")))


@pytest.mark.parametrize(
    ("shape", "images"),
    [((6, 8), 1), ((6, 8, 1), 1), ((3, 6, 8), 3), ((6, 6, 8), 6), ((9, 9, 3), 1), ((5, 9, 9), 5)],
)
def test_grey_arrays_need_no_channel_axis(shape, images):
    assert len(network((6, 8, 1)).classify(noise(*shape))) == images


def test_channels_first_takes_files_and_both_layouts():
    last, first = network(), network((3, 6, 8), data_format="channels_first")
    for pixels in (noise(6, 8, 3), noise(20, 30, 3)):
        expected = table(last.classify(pixels))
        planes = pixels.transpose(2, 0, 1)
        for source in (image_bytes(pixels), pixels, planes, planes[None]):
            np.testing.assert_allclose(table(first.classify(source)), expected, rtol=1e-5)


@pytest.mark.parametrize("end", [[nn.Softmax], [nn.Softmax, nn.Flatten], [nn.Sigmoid]])
def test_probabilities_are_not_squashed_again(end):
    net, x = network(end=[kind() for kind in end]), noise(4, 6, 8, 3)
    np.testing.assert_array_equal(table(net.classify(x)), net.predict(x))


@pytest.mark.parametrize("end", [[], [nn.Sigmoid]])
def test_a_single_logit_gives_two_classes(end):
    net, x = network(outputs=1, end=[kind() for kind in end]), noise(9, 6, 8, 3)
    logits = network(outputs=1)
    logits.set_weights(net.get_weights())
    yes = 1 / (1 + np.exp(-logits.predict(x)))
    np.testing.assert_allclose(table(net.classify(x)), np.hstack([1 - yes, yes]), rtol=1e-5)
    for names, shown in ((None, "01"), (["no", "yes"],) * 2, (["cat"], ["not cat", "cat"])):
        net.class_names = names
        assert [found.label for found in net.classify(x)] == [
            shown[int(p > 0.5)] for p in yes[:, 0]
        ]


def test_independent_logits_get_a_sigmoid_each():
    net, x = network(), noise(2, 6, 8, 3)
    net.compile("adam", nn.SigmoidCrossEntropy())
    np.testing.assert_allclose(table(net.classify(x)), 1 / (1 + np.exp(-net.predict(x))), rtol=1e-5)


@pytest.mark.ci
def test_memory_does_not_grow_with_the_images():
    net, image = nn.Sequential([nn.GlobalAvgPool2D()], (64, 64, 3), "numpy"), noise(64, 64, 3)

    def peak(count):
        tracemalloc.start()
        assert len(net.classify(image.copy() for _ in range(count))) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(3072) - peak(512) < 2560 * image.nbytes / 10


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (None, "got NoneType"),
        (b"no image", "image"),
        (np.zeros(5), r"got shape \(5,\)"),
        (np.zeros((2, 6, 8, 5)), "5 channels"),
        (np.full((2, 6, 8, 3), np.nan), "image 0 .* NaN"),
    ],
)
def test_bad_images_are_refused(images, cause):
    with pytest.raises(nn.MinidnnError, match=cause):
        network().classify(images)


def test_only_image_classifiers_classify():
    with pytest.raises(nn.ShapeError, match="takes one image"):
        nn.Sequential([nn.Dense(3)], (4,), "numpy").classify(np.zeros((1, 4)))
    with pytest.raises(nn.ShapeError, match="one score for each class"):
        nn.Sequential([nn.Conv2D(3, 1)], (4, 4, 1), "numpy").classify(np.zeros((4, 4)))
