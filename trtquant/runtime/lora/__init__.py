"""Private. LoRA adapters, which are inputs of the engine, so that they can change without a rebuild."""
