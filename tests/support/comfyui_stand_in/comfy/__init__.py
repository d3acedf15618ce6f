"""A stand-in for the parts of ComfyUI that the node meets. It shares names with ComfyUI, and no code."""
