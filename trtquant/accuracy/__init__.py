"""Private. Compares an engine, or its simulated network, with the model run by its own library."""
