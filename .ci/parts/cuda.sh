# All that can be checked of the cupy backend without a GPU.
need_extension
PYTHON=$tools/python sh tests/cuda/run.sh ci
