"""Low-bit LLM inference kernels in one small wheel, with whole-model decode in a single launch."""

from nybble.checkpoint import open_checkpoint
from nybble.engine.context import Context
from nybble.engine.loading import load
from nybble.engine.model import Model
from nybble.engine.stream import Reply, Stream
from nybble.ops.attention import attention
from nybble.ops.device_info import DeviceInfo, device_info
from nybble.ops.linear import linear
from nybble.ops.recurrent import causal_conv, delta_rule
from nybble.ops.tuning import tune
from nybble.weights import Weight, dequantize, quantize

__all__ = [
    "Context",
    "DeviceInfo",
    "Model",
    "Reply",
    "Stream",
    "Weight",
    "__version__",
    "attention",
    "causal_conv",
    "delta_rule",
    "dequantize",
    "device_info",
    "linear",
    "load",
    "open_checkpoint",
    "quantize",
    "tune",
]
__version__ = "0.1.0"
