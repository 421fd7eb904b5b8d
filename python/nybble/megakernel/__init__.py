"""The megakernel's host side: the planner, which reads a model's layers, and the launch."""
