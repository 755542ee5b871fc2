"""Reading data: `load` gives a `Dataset`; `read_image` and `read_sound` decode one file."""

from minidnn.data.dataset import Dataset
from minidnn.data.images import read_image
from minidnn.data.loading import load
from minidnn.data.recordings import windows
from minidnn.data.sounds import read_sound

__all__ = ["Dataset", "load", "read_image", "read_sound", "windows"]
