"""Low-bit LLM inference kernels in one small wheel, with whole-model decode in a single launch."""

from nybble.checkpoint import open_checkpoint
from nybble.collectives import Communicator
from nybble.engine.context import Context
from nybble.engine.loading import load
from nybble.engine.model import Model
from nybble.engine.requests import Logprob
from nybble.engine.stream import Reply, Stream
from nybble.frameworks.pinned import device_view, pinned_array
from nybble.ngram import NgramServer, NgramTable, ngram_ids
from nybble.ops.activations import Activations, geglu, quantize_activations, soft_cap, swiglu
from nybble.ops.attention import attention
from nybble.ops.compression import compress_kv
from nybble.ops.conv import causal_conv
from nybble.ops.device_info import DeviceInfo, device_info
from nybble.ops.draft import DraftVocabulary
from nybble.ops.gather import gather_rows
from nybble.ops.heads import head_linear
from nybble.ops.hyper import hyper_mix, mhc
from nybble.ops.indexer import select_keys
from nybble.ops.linear import linear
from nybble.ops.listed import mla_attention, sparse_attention
from nybble.ops.moe import grouped_linear, moe
from nybble.ops.ngram_gate import ngram_gate
from nybble.ops.norms import layer_norm, rms_norm, sandwich_norm
from nybble.ops.paged import mla_cache_insert, paged_attention, qk_norm_rope_cache
from nybble.ops.recurrent import delta_rule
from nybble.ops.routing import moe_combine, moe_sort, route, sigmoid_gate
from nybble.ops.sample import sample
from nybble.ops.sampling import head_topk, indexed_logits, topk
from nybble.ops.tuning import tune
from nybble.weights import Weight, dequantize, quantize

__all__ = [
    "Activations",
    "Communicator",
    "Context",
    "DeviceInfo",
    "DraftVocabulary",
    "Logprob",
    "Model",
    "NgramServer",
    "NgramTable",
    "Reply",
    "Stream",
    "Weight",
    "__version__",
    "attention",
    "causal_conv",
    "compress_kv",
    "delta_rule",
    "dequantize",
    "device_info",
    "device_view",
    "gather_rows",
    "geglu",
    "grouped_linear",
    "head_linear",
    "head_topk",
    "hyper_mix",
    "indexed_logits",
    "layer_norm",
    "linear",
    "load",
    "mhc",
    "mla_attention",
    "mla_cache_insert",
    "moe",
    "moe_combine",
    "moe_sort",
    "ngram_gate",
    "ngram_ids",
    "open_checkpoint",
    "paged_attention",
    "pinned_array",
    "qk_norm_rope_cache",
    "quantize",
    "quantize_activations",
    "rms_norm",
    "route",
    "sample",
    "sandwich_norm",
    "select_keys",
    "sigmoid_gate",
    "soft_cap",
    "sparse_attention",
    "swiglu",
    "topk",
    "tune",
]
__version__ = "0.1.0"
