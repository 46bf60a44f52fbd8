"""How well a model's outputs match those of the dense one."""
