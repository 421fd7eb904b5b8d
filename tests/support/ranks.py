"""Checkpoints for tensor parallelism, whose sizes put the cuts inside groups and blocks, with few KV heads."""

import zlib
from pathlib import Path

import numpy as np
import torch

import nybble
from nybble.collectives.exchanges import connect
from nybble.engine.devices import Placement
from nybble.engine.loading import open_weights
from nybble.engine.parallel import load_share
from support.accuracy import Case, tokens_that_rounding_spares, tokens_without_near_ties
from support.checkpoints import stored_as, write_model
from support.collectives.threads import on_threads
from support.conversions import to_torch
from support.gguf_models import randomize, write_gguf
from support.models import MOE, TINY, arrays_of, random_model, random_tokens
from support.weights import E4M3, random_stored

_WIDE = {"hidden_size": 256, "vocab_size": 268, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
KINDS = {
    "dense": TINY["qwen3"] | _WIDE | _HEADS | {"intermediate_size": 768},
    "hybrid": TINY["qwen3_5-ratio3"]
    | _WIDE
    | {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_value_heads": 4},
    "mixture": MOE["qwen3_moe"]
    | _WIDE
    | _HEADS
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "mlp_only_layers": []},
}
FORMATS = ["bf16", "nvfp4", "gptq-act-order", "gguf"]
_SETTINGS = {
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
}
_GGUF_TYPES = ["Q4_K", "Q6_K", "IQ3_S", "Q8_0"]


def written(folder, config, format):
    """The source to load, and transformers with the same values."""
    oracle = random_model(config)
    arrays = arrays_of(oracle)
    if format == "gguf":
        types = randomize(config, arrays, _gguf_type)
        return write_gguf(folder / "model.gguf", config, arrays, types), oracle
    stored = {}
    for name, array in stored_as("one by one", arrays).items():
        if format == "bf16" or not name.endswith(("_proj.weight", "qkv.weight", "z.weight")):
            stored[name] = array.bfloat16()
            continue
        parts, values = _quantized(name, format, *array.shape)
        array.copy_(torch.tensor(values))
        stored |= {name.removesuffix("weight") + role: to_torch(part) for role, part in parts.items()}
    settings = {"quantization_config": _SETTINGS[format]} if format in _SETTINGS else {}
    return write_model(folder, config | settings, stored), oracle


def _gguf_type(name, shape):
    is_small = name.endswith(("gate.weight", "_a.weight", "_b.weight"))
    return None if is_small else _GGUF_TYPES[zlib.crc32(name.encode()) % len(_GGUF_TYPES)]


def _quantized(name, format, rows, columns):
    """The experts of a stack share their order of columns, so each has some rows of one matrix."""
    stack, _, rest = name.partition(".experts.")
    expert, _, part = rest.partition(".")
    first, seed = rows * int(expert or 0), zlib.crc32((stack + part).encode())
    stored = random_stored(format, 4 * rows if expert else rows, columns, seed)
    given, own = stored.arguments, slice(first, first + rows)
    if format == "nvfp4":
        scales = {"weight_scale": given["scales"][own].view(E4M3), "weight_scale_2": given["global_scale"]}
        return {"weight": given["codes"][own], **scales}, stored.values[own]
    parts = {role: given[role][:, own] for role in ("qweight", "scales")}
    parts |= {"qzeros": given["qzeros"][:, own.start // 8 : own.stop // 8], "g_idx": given["g_idx"]}
    return parts, stored.values[own]


def case_of(kind, oracle, length):
    config = KINDS[kind]
    if kind == "dense":
        return Case.of(config, oracle, random_tokens(config, length))
    choose = tokens_that_rounding_spares if kind == "hybrid" else tokens_without_near_ties
    return Case.of(config, oracle, choose(config, oracle, length), separated=True)


def logits_of(model, tokens, steps=3):
    """From a prompt, and then from single steps."""
    context = model.context(len(tokens))
    return np.array([*context.prefill(tokens[:-steps], all_logits=True), *map(context.step, tokens[-steps:])])


def on_cpu_ranks(source, ranks, work, **options):
    """The results of work(model) on each rank. Threads that all make the same calls are quicker than processes."""

    def run(rank, all_gather):
        exchange = connect(rank, ranks, all_gather, None)
        return work(nybble.Model(load_share(Placement("cpu", None, **options), *open_weights(source), exchange)))

    return on_threads(ranks, run)


def followers(model):
    return [process.pid for process in model._backend.team._processes]


def is_alive(pid):
    """A process whose parent has died may stay a zombie, where nobody reaps those."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
