"""Private. The command line; its commands, flags and JSON are the public part."""
