"""What timm's own modules answer, with ImageNet's weights and with seeded random ones.

To record timm_answers.json again: `pip install --no-deps timm`, and run this file.
"""

import json
import sys
import zlib
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np

ANSWERS = Path(__file__).with_suffix(".json")
KEPT_LOGITS = slice(None, None, 50)


def pixels():
    """Blocks of colour, 64×96. Only the bit stream of NumPy's generators is fixed."""
    colours = np.random.PCG64(0).random_raw(2 * 8 * 12 * 3).astype(np.uint8).reshape(2, 8, 12, 3)
    return colours.repeat(8, axis=1).repeat(8, axis=2)


def random_array(key, shape):
    bits = np.random.PCG64(zlib.crc32(key.encode())).random_raw(int(np.prod(shape)))
    values = ((bits >> 40) / 2**23 - 1).astype(np.float32).reshape(shape)
    if len(shape) > 1:
        return values * np.float32(np.sqrt(4 * len(values) / values.size))
    return 1 + values / 2 if key.endswith(("weight", "running_var")) else values / 4


def random_weights(name):
    shapes = json.loads(ANSWERS.read_text())[name]["shapes"]
    return {key: random_array(key, shape) for key, shape in shapes.items()}


def record():
    import torch

    # timm imports torchvision, which these networks do not use.
    for part in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
        sys.modules[f"torchvision{part}"] = MagicMock(FrozenBatchNorm2d=type("Unused", (), {}))
    sys.modules["torchvision.models.feature_extraction"] = MagicMock()
    import timm

    from minidnn.recipes.imagenet import SOURCES

    def logits(model):
        mean, std = (np.array(model.pretrained_cfg[key]) for key in ("mean", "std"))
        x = torch.from_numpy((pixels() / 255 - mean) / std).permute(0, 3, 1, 2)
        with torch.no_grad():
            rows = model.double().eval()(x)[:, KEPT_LOGITS].tolist()
        return [[float(f"{value:.7g}") for value in row] for row in rows]

    lines = []
    for name, source in SOURCES.items():
        tag = source.repository.removeprefix("timm/")
        model = timm.create_model(tag, pretrained=name.startswith("resnet"))
        assert model.pretrained_cfg["license"] == "apache-2.0"
        answers = {"imagenet": logits(model)} if name.startswith("resnet") else {}
        state = {key: array for key, array in model.state_dict().items() if array.ndim}
        for key, array in state.items():
            array.copy_(torch.from_numpy(random_array(key, array.shape)))
        answers["random"] = logits(model)
        answers["shapes"] = {key: list(array.shape) for key, array in state.items()}
        lines.append(f'"{name}": {json.dumps(answers, separators=(",", ":"))}')
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
