"""Low-bit LLM inference kernels in one small wheel, with whole-model decode in a single launch."""

from nybble.engine.context import Context
from nybble.engine.loading import load
from nybble.engine.model import Model
from nybble.engine.stream import Reply, Stream

__all__ = ["Context", "Model", "Reply", "Stream", "__version__", "load"]
__version__ = "0.1.0"
