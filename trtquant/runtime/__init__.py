"""Private. Runs a built engine: calls, LoRA adapters, text generation, timing and Triton.

Nothing here imports the compiler, and loading an engine does not import torch.
"""
