"""What we call the things that Keras and PyTorch call otherwise."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

# Applied in order to a name in lower case.
_REWRITES = {
    "^conv(.d)transpose$": r"convtranspose\1",
    "^(batchnorm|layernorm|groupnorm|instancenorm)(alization|.d)$": r"\1",
    "average": "avg",
    "pooling": "pool",
    "sampling": "sample",
    "padding": "pad",
    "^(linear|lazylinear)$": "dense",
    "^(depthwise|separable)conv": "conv",
    "^(model|module)$": "graph",
    "^load_model$": "load",
    "^concatenate$": "concat",
    "^rescaling$": "rescale",
    "^(resizing|interpolate)$": "resize",
    "^simplernn$": "rnn",
    "^swish$": "silu",
    "^random(rotation|zoom|translation)$": "randomaffine",
    "^(colorjitter|randombrightness|randomcontrast)$": "randomcolor",
    "^(crossentropyloss|(sparse)?categoricalcrossentropy)$": "softmaxcrossentropy",
    "^bcewithlogitsloss$": "sigmoidcrossentropy",
    "^bceloss$": "binarycrossentropy",
    "^(mseloss|meansquarederror)$": "mse",
    "^(l1loss|meanabsoluteerror)$": "mae",
    "^(huberloss|smoothl1loss)$": "huber",
}


def missing_name(module: str, name: str, known: Sequence[str]) -> AttributeError:
    ours, guess = {item.lower(): item for item in known}, name.lower()
    for pattern, replacement in _REWRITES.items():
        guess = re.sub(pattern, replacement, guess)
    close = difflib.get_close_matches(guess, ours, n=1, cutoff=0.8)
    hint = f". Did you mean nn.{ours[close[0]]}?" if close else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{hint}")
