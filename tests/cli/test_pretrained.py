import json
import socket

import numpy as np
import pytest
from support import timm_answers

import minidnn as nn
from minidnn.recipes.imagenet import SOURCES

pytestmark = pytest.mark.ci
hub, safetensors = map(pytest.importorskip, ("huggingface_hub", "safetensors.numpy"))
ANSWERS = json.loads(timm_answers.ANSWERS.read_text())
SHAPE = (64, 96, 3)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "small.safetensors"
    safetensors.save_file(timm_answers.random_weights("mobilenetv3_small"), path)
    return path


def assert_answers(net, expected):
    found = net.predict(timm_answers.pixels())[:, timm_answers.KEPT_LOGITS]
    spread = np.abs(np.subtract(*expected)).max()  # What the image changes, not the biases.
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * spread)


@pytest.mark.parametrize("name", SOURCES)
def test_random_weights_give_timms_logits(name, tmp_path):
    safetensors.save_file(timm_answers.random_weights(name), tmp_path / "w")
    net = nn.pretrained(name, input_shape=SHAPE, weights=tmp_path / "w")
    assert_answers(net, ANSWERS[name]["random"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_downloaded_weights_give_timms_logits(name):
    net = nn.pretrained(name, input_shape=SHAPE)
    assert_answers(net, ANSWERS[name]["imagenet"])
    assert "Apache-2.0" in net.metadata["credit"]


@pytest.mark.slow
def test_few_small_grey_images_are_learnt():
    data = nn.data.load("fashion-mnist-sample")
    fitted = nn.Classifier("resnet18").fit(data.x[:200], data.y[:200])
    assert fitted.score(data.test.x[:200], data.test.y[:200]) > 0.7


def test_features_a_fresh_head_and_grey_images(small):
    def make(**options):
        return nn.pretrained("mobilenetv3_small", weights=small, **options)

    grey = timm_answers.pixels()[..., :1]
    whole, colour = make(input_shape=SHAPE), grey.repeat(3, axis=3)
    features = make(input_shape=(64, 96, 1), classes=0).predict(grey)
    kernel, bias = whole.layers[-1].get_weights()
    np.testing.assert_allclose(features @ kernel + bias, whole.predict(colour), atol=1e-4)
    assert make(classes=5).output_shape == (5,)


def test_the_command_takes_a_local_file_and_enlarges_small_images(cli, small, data):
    words = "--model", "mobilenetv3_small", "--weights", small
    result = cli.json("train", data, *words)
    net = nn.load("model.mdnn")
    assert (net.input_shape, net.get_layer("conv_stem").input.shape) == ((8, 8, 1), (64, 64, 3))
    assert result["accuracy"] > 2 * result["baseline"]
    assert cli.json("evaluate", "model.mdnn", data)["confusion"] == result["confusion"]
    assert net.metadata["run"]["options"]["weights"] == small.name


def test_photos_keep_their_detail(small, tmp_path):
    from PIL import Image

    for number, name in enumerate("aabb"):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("RGB", (70 + number, 90), (60 * number, 0, 0)).save(
            tmp_path / name / f"{number}.png"
        )
    classifier = nn.Classifier("mobilenetv3_small", weights=small, freeze=True, epochs=1)
    assert classifier.fit(tmp_path).network_.input_shape == (224, 224, 3)
    with pytest.warns(UserWarning, match="size=224"):
        classifier.fit(nn.data.load(tmp_path))


def test_offline_it_says_what_to_fetch(cli, data, monkeypatch):
    def unreachable(*arguments):
        raise socket.gaierror

    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(hub, "hf_hub_download", unreachable)
    with pytest.raises(nn.ModelFileError, match=r"resnet18.a1_in1k/resolve/.* weights='model"):
        nn.pretrained("resnet18")
    status, _, err = cli("train", data, "--model", "resnet50")
    assert status == 1 and "--weights model.safetensors" in err


def test_mistakes(cli, small, data):
    for words, cause in (
        (["resnet18", "--weights", small], "lacks conv1.weight"),
        (["mobilenetv3_large", "--weights", small], "does not hold the weights"),
        (["resnet18", "--weights", data], "safetensors file"),
        (["resnet18", "--weights", "absent"], "absent"),
        ([small], "goes in --weights"),
        (["resnet19"], "resnet18"),
    ):
        assert cause in cli.refusal("train", data, "--model", *words)
    safetensors.save_file(safetensors.load_file(small) | {"more.weight": np.ones(1)}, "deeper")
    with pytest.raises(nn.ModelFileError, match=r"no place for more\.weight"):
        nn.pretrained("mobilenetv3_small", weights="deeper")
