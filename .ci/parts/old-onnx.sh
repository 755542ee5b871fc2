# Exports run in ONNX Runtime 1.16 and in OpenCV 4.6, both under Debian 12's own Python and NumPy.
need_packages python3-opencv
need_extension
"$tools/pip" install --target "$SCRATCH/old-onnx" --no-deps --only-binary=:all: \
    --python-version 3.11 onnxruntime==1.16.3
OLD_ONNX_RUNTIME=$SCRATCH/old-onnx "$tools/pytest" -q tests/onnx_interop/old_runtimes.py
