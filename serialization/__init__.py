"""The container of model files. It knows plain values and arrays, and nothing of layers."""

from minidnn.serialization.container import VERSION, read, write
from minidnn.serialization.files import atomic_write, check_writable

__all__ = ["VERSION", "atomic_write", "check_writable", "read", "write"]
