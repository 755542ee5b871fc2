"""Downloads the pretrained weights, unless Hugging Face's cache has them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import minidnn as nn

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_resnet18.py"


@pytest.mark.slow
def test_the_example_matches_pytorch_and_learns(tmp_path):
    for module in ("torch", "onnxscript", "huggingface_hub", "safetensors"):
        pytest.importorskip(module)
    command = [sys.executable, EXAMPLE, "--tiny", "--out", tmp_path / "model.mdnn"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"logits: (\S+)", result.stdout)[1]) < 1e-4
    assert float(re.search(r"accuracy: (\S+)", result.stdout)[1]) > 0.5
    assert nn.load(tmp_path / "model.mdnn").output_shape == (10,)
