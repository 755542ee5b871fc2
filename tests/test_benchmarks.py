"""The benchmark compares like with like, and its command runs. No timing is asserted."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidnn as nn

ROOT = Path(__file__).parent.parent


@pytest.fixture
def module(monkeypatch):
    """Imports from benchmarks/, which is not installed with the package."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def benchmark(*arguments, **variables):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    # Sleeping threads keep the run short on a busy machine.
    variables = {**os.environ, "OMP_WAIT_POLICY": "PASSIVE", **variables}
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.mark.ci
@pytest.mark.parametrize("channels_last", [True, False])
def test_twins_compute_the_same_outputs_and_gradients(module, channels_last):
    torch = pytest.importorskip("torch")
    workloads, twins = module("workloads"), module("twin")
    for name in workloads.NETWORKS:
        net = workloads.network(name, "numpy")
        x, _ = workloads.random_data(net.input_shape, 2)
        # In float32, rounding alone flips some of a deep network's ReLUs, and their gradients.
        model = twins.twin(net, channels_last).eval().double()
        net = nn.Graph(net.input, net.output, "numpy", dtype="float64")
        theirs = twins.to_torch(x, channels_last).double().requires_grad_()
        scores = model(theirs)
        found = net.forward(x)
        np.testing.assert_allclose(found, twins.to_numpy(scores), atol=1e-4, err_msg=name)

        scores.backward(torch.ones_like(scores))
        dx = net.backward(np.ones_like(found))
        error = np.linalg.norm(twins.to_numpy(theirs.grad).reshape(dx.shape) - dx)
        assert error < 1e-3 * np.linalg.norm(dx), name
        trained = sum(parameter.numel() for parameter in model.parameters())
        assert trained == sum(gradient.size for gradient in net.get_gradients()), name


@pytest.mark.ci
def test_the_default_recipe_is_mirrored(module):
    torch = pytest.importorskip("torch")
    workloads, twins, peer = module("workloads"), module("twin"), module("jobs.pytorch")
    torch.set_flush_denormal(False)  # Importing the peer set it, and other tests need denormals.
    data = nn.data.load("fashion-mnist-sample")
    net = workloads.recipe("default", data, "numpy", epochs=1).network
    images, labels = np.array(data.x[:4]), np.array(data.y[:4])
    x, y = twins.to_torch(images, True), torch.from_numpy(labels)
    scores = peer.inference(twins.twin(net, True), x)
    np.testing.assert_allclose(net.predict(images), scores, atol=1e-4)

    # Each side draws its own dropout masks, so the steps are compared on a network without any.
    layers = [nn.Rescale(1 / 255), nn.Flatten(), nn.Dense(10)]
    plain = nn.Sequential(layers, images.shape[1:], "numpy")
    plain.compile(net.optimizer, net.loss)
    model = twins.twin(plain, True)
    step = peer.mirrored_step(plain, model)
    for _ in range(20):
        step(x, y)
        plain.train_step(images, labels)
    np.testing.assert_allclose(plain.predict(images), peer.inference(model, x), atol=1e-3)


@pytest.mark.ci
@pytest.mark.parametrize("name", ["lenet", "resnet8", "signal"])
def test_flops_agree_with_pytorchs_counter(module, name):
    counting = pytest.importorskip("torch.utils.flop_counter")
    workloads, twins = module("workloads"), module("twin")
    net = workloads.network(name, "numpy")
    model = twins.twin(net, channels_last=False).eval()
    x = twins.to_torch(workloads.random_data(net.input_shape, 1)[0], channels_last=False)
    with counting.FlopCounterMode(display=False) as counter:
        scores = model(x)
        assert counter.get_total_flops() == workloads.flops_per_sample(name, training=False)
        scores.sum().backward()
        assert counter.get_total_flops() == workloads.flops_per_sample(name, training=True)


def test_sides_that_disagree_are_not_timed(module):
    workers = module("workers")
    with workers.Worker() as worker:
        lenet, convnet = (
            {name: [workers.Entry(worker, "ours.predict", (name, 1, "numpy"))]}
            for name in ("lenet", "convnet")
        )
        with pytest.raises(workers.BenchmarkError, match="lenet and convnet disagree"):
            workers.Method(1, 0, 0).race(lenet | convnet)


@pytest.mark.slow
def test_a_baseline_runs_its_own_code(tmp_path):
    options = "predict", "--only", "lenet", "--quick", "--no-peers", "--baseline", tmp_path
    assert "not a checkout" in benchmark(*options).stderr
    copy = shutil.copytree(Path(nn.__file__).parent, tmp_path / "minidnn")
    result = benchmark(*options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("baseline, ms") == result.stdout.count("geometric mean") == 2
    with open(copy / "__init__.py", "a") as file:
        file.write("ReLU = Tanh\n")
    assert "minidnn and baseline disagree" in benchmark(*options).stderr


def test_unknown_names_are_refused():
    for arguments in (["trian"], ["train", "--only", "lenet,trian"]):
        result = benchmark(*arguments)
        assert result.returncode == 2 and "unknown name 'trian'" in result.stderr


@pytest.mark.ci
def test_gpu_mode_without_a_gpu_says_so():
    pytest.importorskip("torch")
    result = benchmark("--gpu", "--quick", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and not result.stdout
    assert "GPU" in result.stderr or "CuPy" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_every_section_runs_and_separate_runs_add_up(tmp_path):
    for package in ("torch", "onnx", "onnxruntime", "matplotlib"):
        pytest.importorskip(package)
    outputs = []
    for sections in (["recipe"], []):
        result = benchmark(*sections, "--quick", "--out", tmp_path)
        assert result.returncode == 0, result.stderr
        outputs += [line for line in result.stdout.splitlines() if line.startswith("|")]

    stored = json.loads((tmp_path / "results.json").read_text())
    timed = {"train", "predict", "pooling", "augmentation"}
    assert set(stored) == {*timed, "numpy", "contention", "cores", "memory", "recipe"}
    report = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert sorted(outputs) == sorted(line for line in report.splitlines() if line.startswith("|"))
    assert report.count("Measured on") == 1 and "mean nothing" in report
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
