"""Private. A TensorRT network as a plain list of layers, and a simulator that runs the list on a CPU.

This is the check on the converters, so it knows nothing of formats or readers and decodes with ml_dtypes.
"""
