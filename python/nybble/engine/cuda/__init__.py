"""The engine on a GPU: a plan made on the host, and the kernel that runs it."""

from nybble.engine.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
