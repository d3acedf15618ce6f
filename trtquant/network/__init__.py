"""Private. A TensorRT network as a plain list of layers, with a CPU simulator and an ONNX writer for it.

The simulator is the check on the converters. So it knows nothing of trtquant's formats or readers, and
dequantizes with its own code, which is based on ml_dtypes.
"""
