"""minidnn's speed beside PyTorch, ONNX Runtime and OpenVINO: python -m benchmarks --help"""
