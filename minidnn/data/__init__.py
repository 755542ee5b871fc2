"""Reading data sets and images."""

from minidnn.data.dataset import Dataset
from minidnn.data.images import read_image
from minidnn.data.loading import load

__all__ = ["Dataset", "load", "read_image"]
