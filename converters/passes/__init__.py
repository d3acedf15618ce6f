"""Passes that rewrite and check the FX graph before the converters turn it into a TensorRT network."""
