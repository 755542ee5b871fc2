"""Reading data: `load` gives a `Dataset`, and `read_image` the pixels of one file."""

from minidnn.data.dataset import Dataset
from minidnn.data.images import read_image
from minidnn.data.loading import load

__all__ = ["Dataset", "load", "read_image"]
