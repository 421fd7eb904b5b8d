"""Low-bit LLM inference kernels in one small wheel, with whole-model decode in a single launch."""

from nybble.checkpoint import open_checkpoint
from nybble.engine.context import Context
from nybble.engine.loading import load
from nybble.engine.model import Model
from nybble.engine.stream import Reply, Stream
from nybble.ops.activations import Activations
from nybble.ops.attention import attention
from nybble.ops.device_info import DeviceInfo, device_info
from nybble.ops.linear import linear
from nybble.ops.moe import grouped_linear, moe
from nybble.ops.recurrent import causal_conv, delta_rule
from nybble.ops.routing import moe_combine, moe_sort, route, sigmoid_gate
from nybble.ops.tuning import tune
from nybble.weights import Weight, dequantize, quantize

__all__ = [
    "Activations",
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
    "grouped_linear",
    "linear",
    "load",
    "moe",
    "moe_combine",
    "moe_sort",
    "open_checkpoint",
    "quantize",
    "route",
    "sigmoid_gate",
    "tune",
]
__version__ = "0.1.0"
