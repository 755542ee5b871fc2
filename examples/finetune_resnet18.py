"""Bring a pretrained ResNet-18 from PyTorch through ONNX, and fine-tune a new head.

Downloads timm/resnet18.a1_in1k (47 MB, Apache-2.0) from Hugging Face. Beside the onnx and torch
extras it needs: pip install huggingface_hub safetensors onnxscript
"""

import argparse
import tempfile
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import minidnn as nn

REPOSITORY = "timm/resnet18.a1_in1k"
# What the network was trained on: (pixel / 255 - MEAN) / STD.
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
ENLARGEMENT = 3


class Block(torch.nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels
        self.conv1 = torch.nn.Conv2d(channels, width, 3, stride, 1, bias=False)
        self.bn1 = torch.nn.BatchNorm2d(width)
        self.conv2 = torch.nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = torch.nn.BatchNorm2d(width)
        self.downsample = torch.nn.Sequential()
        if stride > 1:
            self.downsample.append(torch.nn.Conv2d(channels, width, 1, stride, bias=False))
            self.downsample.append(torch.nn.BatchNorm2d(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x)))))
        return torch.relu(y + self.downsample(x))


def pretrained_resnet18() -> torch.nn.Module:
    parts: OrderedDict[str, torch.nn.Module] = OrderedDict(
        conv1=torch.nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=torch.nn.BatchNorm2d(64),
        relu=torch.nn.ReLU(),
        maxpool=torch.nn.MaxPool2d(3, 2, 1),
    )
    for number, (channels, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        parts[f"layer{number}"] = torch.nn.Sequential(Block(channels, width), Block(width, width))
    parts.update(
        pool=torch.nn.AdaptiveAvgPool2d(1), flat=torch.nn.Flatten(), fc=torch.nn.Linear(512, 1000)
    )
    model = torch.nn.Sequential(parts)
    model.load_state_dict(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    return model.eval()


def through_onnx(model: torch.nn.Module, backend: str) -> nn.Network:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "resnet18.onnx"
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, verbose=False)
        return nn.from_onnx(path, backend, data_format="channels_last")


def check_logits(model: torch.nn.Module, resnet: nn.Network, grey_images: np.ndarray) -> None:
    enlarged = grey_images.repeat(8, axis=1).repeat(8, axis=2)
    x = ((enlarged / 255 - MEAN) / STD).astype(np.float32)
    with torch.no_grad():
        expected = model(torch.from_numpy(x).permute(0, 3, 1, 2)).numpy()
    difference = np.abs(resnet.predict(x) - expected).max()
    print(f"Largest difference from PyTorch's logits: {difference:.1e}")
    if not difference < 1e-4:
        raise SystemExit("The imported network does not match PyTorch")


def feature_extractor(resnet: nn.Network) -> nn.Network:
    """From 28 × 28 grey pixels to the 512 features that ImageNet's classifier read."""
    body = nn.Graph(resnet.input, resnet.get_layer("fc").input, resnet.backend)
    body.trainable = False
    image = nn.Input((28, 28, 1))
    colour = nn.Concat()([nn.Upsample2D(ENLARGEMENT)(image)] * 3)
    features = body(nn.Rescale(1 / (255 * STD), -MEAN / STD)(colour))
    return nn.Graph(image, features, resnet.backend)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="use a few images, for a quick check")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--out", help="save the fine-tuned network here")
    options = parser.parse_args()
    data = nn.data.load("fashion-mnist-sample")
    train, test = (slice(200), slice(100)) if options.tiny else (slice(None), slice(None))
    x, y = data.x[train], data.y[train]

    model = pretrained_resnet18()
    resnet = through_onnx(model, options.backend)
    check_logits(model, resnet, x[: 2 if options.tiny else 16])

    # The body is frozen, so each image needs to go through it only once.
    start = time.perf_counter()
    extractor = feature_extractor(resnet)
    head = nn.Sequential([nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(10)], (512,), options.backend)
    head.compile(nn.AdamW(1e-3), nn.SoftmaxCrossEntropy())
    head.fit(extractor.predict(x), y, epochs=30, verbose=False)

    net = nn.Sequential([extractor, head], (28, 28, 1), options.backend)
    net.class_names = data.class_names
    net.compile(nn.AdamW(1e-4), nn.SoftmaxCrossEntropy())
    accuracy = net.evaluate(data.test.x[test], data.test.y[test])["accuracy"]
    seconds = time.perf_counter() - start
    print(f"Fine-tuned on {len(x)} images in {seconds:.0f} s on {net.backend}")
    print(f"Test accuracy: {accuracy:.3f}")
    if options.out:
        net.save(options.out)


if __name__ == "__main__":
    main()
