from setuptools import setup

setup(cffi_modules=["minidnn/backends/avx/build.py:ffi"])
