"""Private. The saved engine. Nothing here imports torch or TensorRT until an engine is run."""
