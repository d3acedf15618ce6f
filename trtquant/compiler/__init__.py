"""From a model to an exported program, a network and a plan."""
