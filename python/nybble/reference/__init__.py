"""The operations in plain NumPy: the CPU path, and the specification that the kernels are tested against."""
