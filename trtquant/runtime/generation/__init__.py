"""Private. Text generation, in which transformers' own loop drives an engine that has a KV cache."""
