"""minidnn's speed beside PyTorch and ONNX Runtime: python -m benchmarks --help"""
