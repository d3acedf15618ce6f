"""Private. Takes a model to an exported program, a TensorRT network and a plan. Start at pipeline.py."""
