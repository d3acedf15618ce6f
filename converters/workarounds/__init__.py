"""One module for each fault of the builder."""
