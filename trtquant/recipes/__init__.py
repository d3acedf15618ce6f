"""Private. ``--quantize``: has a source library quantize a float model, and measures the accuracy lost.

``quantize.py`` applies a recipe. A library's own file defines ``quantize_layer(library, setting, linear)``,
except for ModelOpt's, which converts the whole model at once.
"""
