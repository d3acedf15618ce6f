"""Private. The only users of Torch-TensorRT's private names, and of what differs between the TensorRTs."""
