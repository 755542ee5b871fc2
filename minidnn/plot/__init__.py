"""Pictures of networks and their results.

Each function but `to_dot` needs the `plot` extra, and returns a matplotlib Figure that pyplot
does not know of: call its `savefig`, or leave it as the last value of a notebook cell.
"""

from minidnn.plot.graph import to_dot
from minidnn.plot.inside import feature_maps, filters, grad_cam
from minidnn.plot.results import confusion_matrix, learning_curves, worst_mistakes

__all__ = [
    "confusion_matrix",
    "feature_maps",
    "filters",
    "grad_cam",
    "learning_curves",
    "to_dot",
    "worst_mistakes",
]
