"""int8 after training, by TensorFlow Lite's scheme.

An int8 network is a float one whose kernels are whole steps of a scale, and a range for each value.
`calibration` measures those ranges. From the two, `fusion` and `lowering` derive a program of the
integer `steps`, which `reference` defines and `model` runs.
"""
