"""Builds the C extension. Everything else about the package is in setup.cfg."""

import os
from concurrent.futures import ThreadPoolExecutor

from setuptools import setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """Compiles an extension's sources side by side: each instruction set takes many seconds."""

    def build_extensions(self):
        compile_in_turn = self.compiler.compile

        def compile_in_parallel(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = pool.map(lambda source: compile_in_turn([source], **options), sources)
                return [path for (path,) in objects]

        self.compiler.compile = compile_in_parallel
        # Time stamps do not show that the compiler or its flags have changed.
        self.force = True
        super().build_extensions()


setup(cffi_modules=["minidnn/backends/avx/build.py:ffi"], cmdclass={"build_ext": ParallelBuild})
