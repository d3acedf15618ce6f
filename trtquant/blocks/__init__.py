"""Private. A model whose repeated blocks run as engines that take their weights as inputs."""
