"""The structure of a network: tensors, uses of layers, and their order."""
