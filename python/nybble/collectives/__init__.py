"""Collectives for tensor parallelism."""

from nybble.collectives.communicator import Communicator

__all__ = ["Communicator"]
