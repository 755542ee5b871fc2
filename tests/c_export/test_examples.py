"""The C program and the web page, built as the manual says, answer as `classify` does."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.c_programs import STRICT, build

import minidnn as nn

pytestmark = pytest.mark.ci

EXAMPLES = Path(__file__).parents[2] / "examples"
BROWSER_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def data():
    return nn.data.load("fashion-mnist-sample")


@pytest.fixture(scope="module")
def clothes(data):
    layers = [nn.Rescale(1 / 255), nn.Conv2D(8, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten()]
    net = nn.Sequential([*layers, nn.Dense(10)], (28, 28, 1))
    net.compile(nn.Adam(0.01), nn.SoftmaxCrossEntropy())
    net.fit(data.x, data.y, epochs=1, verbose=False)
    net.class_names = data.class_names
    return net


@pytest.fixture(scope="module")
def colours():
    """All that the other is not: in colour, channels first, oblong, with one output."""
    layers = [nn.Conv2D(3, 3), nn.Asinh(), nn.Flatten(), nn.Dense(1)]
    net = nn.Sequential(layers, (3, 12, 40), "numpy", data_format="channels_first")
    net.class_names = ["<b>cold</b>", "warm"]
    net.metadata["pixel_range"] = [-1, 1]
    return net


def tinted(data, index):
    grey = np.asarray(data.test.x[index])
    return Image.fromarray((grey * np.random.default_rng(index).random(3)).astype(np.uint8))


@pytest.mark.parametrize(
    ("model", "mode", "size"), [("clothes", "L", (28, 28)), ("colours", "RGB", (40, 12))]
)
def test_the_c_program(model, mode, size, data, request, tmp_path):
    net = request.getfixturevalue(model)
    nn.to_c(net, tmp_path / "model.c")
    program = build(["cc", *STRICT, "-I."], tmp_path, [EXAMPLES / "c" / "main.c", "model.c"])
    paths = [tmp_path / f"{index}.ppm" for index in range(0, len(data.test), 25)]
    for path in paths:
        tinted(data, int(path.stem)).convert(mode).resize(size).save(path)
    labels = [answer.label for answer in net.classify(paths)]
    printed = subprocess.check_output([program, *paths], text=True).splitlines()
    assert printed == [f"{path}: {label}" for path, label in zip(paths, labels, strict=True)]
    assert len(set(labels)) > 1

    paths[0].write_bytes(paths[0].read_bytes()[:-1])
    result = subprocess.run([program, paths[0]], capture_output=True, text=True)
    assert result.returncode == 1 and "expected a whole" in result.stderr


@pytest.fixture
def page(tmp_path):
    """In a browser, with `tmp_path` served on this machine alone."""
    playwright = pytest.importorskip("playwright.sync_api")
    pytest.importorskip("ziglang")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        playwright.sync_playwright() as driver,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = driver.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS.split())
        address = f"http://127.0.0.1:{server.server_port}"
        yield browser.new_page(base_url=address, viewport={"width": 520, "height": 800})
        browser.close()
        server.shutdown()


def pictures(data, folder):
    """Larger, smaller, turned by EXIF, transparent, and white on nothing."""
    picture, exif = tinted(data, 300), Image.Exif()
    exif[0x0112] = 6
    mask = picture.convert("L").point(lambda value: 255 * (value > 20))
    picture.resize((333, 190)).save(folder / "large.png")
    picture.resize((17, 9)).save(folder / "small.png")
    picture.resize((60, 45)).save(folder / "turned.jpg", exif=exif)
    Image.merge("RGBA", [*picture.split(), mask]).save(folder / "cut out.png")
    Image.merge("LA", [Image.new("L", mask.size, 255), mask]).save(folder / "strokes.png")
    return sorted([*folder.glob("*.png"), *folder.glob("*.jpg")])


def check_answers(page, net, picture):
    page.wait_for_selector("#answers tr")
    (expected,) = net.classify(picture)
    labels = page.locator("#answers td:first-child").all_text_contents()
    shown = page.locator("meter").evaluate_all("meters => meters.map(meter => meter.value)")
    assert labels[0] == expected.label
    wanted = [expected.probabilities[net.class_names.index(label)] for label in labels]
    np.testing.assert_allclose(shown, wanted, atol=1e-5, err_msg=str(picture)[:99])
    return expected.label


@pytest.mark.slow
def test_the_web_page(page, clothes, colours, data, tmp_path):
    paths, settings = pictures(data, tmp_path), {**os.environ, "PYTHON": sys.executable}
    small = nn.quantize(clothes, data)
    for name, net in {"colours": colours, "int8": small, "clothes": clothes}.items():
        (clothes if net is small else net).save(tmp_path / "model.mdnn")
        command = [EXAMPLES / "web" / "build.sh", tmp_path / "model.mdnn", tmp_path / name]
        command += ["--int8", "fashion-mnist-sample"] if net is small else []
        subprocess.run(command, env=settings, check=True)
        page.goto(f"/{name}/")
        page.get_by_text("Draw something").wait_for()
        for path in paths:
            page.set_input_files("#file", path)
            check_answers(page, net, path)
            page.click("#clear")

    page.set_input_files("#file", tmp_path / "model.mdnn")
    page.get_by_text("cannot read model.mdnn").wait_for()

    box = page.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 108, box["y"] + 265)
    page.mouse.down()
    for x, y in [(108, 15), (172, 15), (172, 265), (160, 90), (140, 35), (120, 90)]:
        page.mouse.move(box["x"] + x, box["y"] + y)
    page.mouse.up()
    drawing = page.evaluate("""async () => {
        const file = await new Promise((done) => document.querySelector("canvas").toBlob(done));
        return Array.from(new Uint8Array(await file.arrayBuffer()));
    }""")
    assert check_answers(page, clothes, bytes(drawing)) == "Trouser"
    page.screenshot(path=tmp_path / "page.png")
