"""Private. The eager side of a comparison."""
