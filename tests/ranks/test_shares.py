"""Each rank's share of every architecture and format, on the CPU, against transformers."""

from collections import Counter
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace

import numpy as np
import pytest

import nybble
from nybble.layers import Attention, Linear, Ranks, find
from nybble.layers.sharding import Summed, sharded
from nybble.models import describe
from support import shapes
from support.families import FAMILIES
from support.models import GRANITE_DENSE, MOE, ODD, TINY, oracle_logits, random_model, random_tokens, relative_error
from support.ranks import FORMATS, KINDS, logits_of, on_cpu_ranks, written

CONFIGS = {**TINY, **MOE, **ODD, **FAMILIES, "granite": GRANITE_DENSE}
CONFIGS |= {f"{name}-even": CONFIGS[name] | {"num_attention_heads": 4} for name in ("olmo2", "minimax_m2")}


def ranks_of(size):
    return [Ranks(SimpleNamespace(rank=rank, size=size)) for rank in range(size)]


def check(source, ranks, tokens, expected, **options):
    first, *others = on_cpu_ranks(source, ranks, lambda model: logits_of(model, tokens), **options)
    assert max(map(relative_error, first, expected)) < 2e-4
    assert all(np.array_equal(other, first) for other in others)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_architecture(tmp_path, name):
    oracle, tokens = random_model(CONFIGS[name]), random_tokens(CONFIGS[name], 44)
    oracle.save_pretrained(tmp_path)
    ranks = 4 if "even" in name else 2 + list(CONFIGS).index(name) % 3
    check(tmp_path, ranks, tokens, oracle_logits(oracle, tokens))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_formats(tmp_path, kind, format):
    (source, oracle), tokens = written(tmp_path, KINDS[kind], format), random_tokens(KINDS[kind], 12)
    for ranks in (2, 4):
        check(source, ranks, tokens, oracle_logits(oracle, tokens))


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_a_matrix_is_quantized_before_it_is_cut(tmp_path, format):
    (source, _), tokens = written(tmp_path, KINDS["hybrid"], "bf16"), random_tokens(KINDS["hybrid"], 12)
    check(source, 4, tokens, logits_of(nybble.load(source, device="cpu", quantize=format), tokens), quantize=format)


@pytest.mark.parametrize("tiled", [False, True])
def test_every_head_has_one_rank_and_its_own_kv_head_there(tiled):
    for kv_heads, group, size in np.ndindex(9, 7, 9):
        shares = [ranks.heads(group * kv_heads, kv_heads, tiled=tiled) for ranks in ranks_of(size) if kv_heads * group]
        if group * kv_heads < size or not size:
            assert not any(shares)
            continue
        owners = Counter()
        for heads, kv in ([[i for run in share.runs for i in run] for share in pair] for pair in shares):
            owners.update(heads)
            used = [kv[j % len(kv) if tiled else j // (len(heads) // len(kv))] for j in range(len(heads))]
            assert used == [head % kv_heads if tiled else head // group for head in heads]
            assert heads == sorted(heads) != []
        assert owners == Counter(range(group * kv_heads))


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("config", [shapes.QWEN3_5_35B_A3B, shapes.MISTRAL_7B, shapes.GPT_OSS_20B])
def test_a_rank_holds_little_more_than_its_part_of_a_published_model(config, size):
    def parameters(node):
        return sum(prod(part.shape) for linear in set(find(Linear, node)) for part in linear.parts)

    model = describe(config)
    table = prod(model.embedding.shape)
    held = [parameters(sharded(model, ranks)) - table for ranks in ranks_of(size)]
    assert parameters(model) - table <= sum(held)
    assert max(held) < 1.1 * (parameters(model) - table) / size


def test_a_subclass_that_says_nothing_stays_whole():
    @dataclass
    class Other(Attention):
        pass

    model = describe(TINY["llama3"])
    model.layers[0].mixer.__class__ = Other
    first, second, _ = sharded(model, ranks_of(2)[1]).layers
    assert first.mixer is model.layers[0].mixer
    assert isinstance(second.mixer, Summed)
