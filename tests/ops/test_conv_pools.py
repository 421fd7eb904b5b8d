"""`causal_conv` over a pool of states, as its callers meet it. The kernel's tests run here on the reference."""

import jax
import numpy as np
import pytest
import torch

import nybble
from ops.test_conv_pool_kernels import *  # noqa: F403
from support.conv_pools import CONV_SCENARIOS, check_conv, conv_call
from support.errors import refused
from support.experts import F32
from support.frameworks import ALL, JAX, SLICEABLE, TORCH, in_each, normal
from support.kernels import HOST


@pytest.fixture
def tier():
    return HOST


def check_in(framework, call, function=nybble.causal_conv):
    given = {name: framework.put(x) if isinstance(x, np.ndarray) else x for name, x in call.items()}
    check_conv([*map(framework.get, function(**given))], call)


@in_each(ALL)
@pytest.mark.parametrize("name", ["ragged-and-long", "checkpoints", "replay", "replay-of-no-tokens-at-all"])
def test_frameworks(framework, name):
    check_in(framework, CONV_SCENARIOS[name]())


@in_each(JAX)
def test_under_jit(framework):
    check_in(framework, CONV_SCENARIOS["replay"](), jax.jit(nybble.causal_conv))


@in_each(TORCH)
def test_compiled_with_every_size_dynamic(framework):
    torch.compiler.reset()
    compiled = torch.compile(nybble.causal_conv, fullgraph=True, dynamic=True, backend="aot_eager")
    check_in(framework, CONV_SCENARIOS["replay"](), compiled)


@in_each(ALL)
def test_no_state_is_zeros_for_each_sequence(framework):
    call = conv_call(5, 3, offsets=[0, 2, 2, 5])
    x, weight, offsets = framework.put_all([call["x"], call["weight"], call["offsets"]])
    results = nybble.causal_conv(x, weight, offsets=offsets)
    check_conv([*map(framework.get, results)], call | {"state": np.zeros_like(call["state"])})


@in_each(SLICEABLE)
def test_the_state_and_the_drafts_may_share_the_rows_of_one_pool(framework):
    call = conv_call(4, 3, room=3, slots=[2, 0], accepted=[3, 1])
    pool = framework.put(np.stack([call["state"], call["drafts"]], 1))
    given = {name: framework.put(x) for name, x in call.items()} | {"state": pool[:, 0], "drafts": pool[:, 1]}
    y = framework.get(nybble.causal_conv(**given)[0])
    check_conv([y, *framework.get(pool).swapaxes(0, 1)], call)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"offsets": (0, 4)}, TypeError, "offsets: got a tuple"),
        ({"offsets": []}, ValueError, "offsets is empty"),
        ({"offsets": normal(3, dtype=F32)}, TypeError, "offsets is float32"),
        ({"offsets": [0, 1, 4], "slots": [0]}, ValueError, "slots has shape"),
        ({"offsets": [0, 4], "x": normal(1, 4, 10)}, ValueError, "offsets need arrays without a batch axis"),
        ({"slots": [0, 1, 0]}, ValueError, "4 tokens, which 3 sequences cannot share equally"),
        ({"slots": [[0], [1]]}, ValueError, "slots has shape"),
        ({"slots": [0], "state": None}, ValueError, "state is None, but slots"),
        ({"slots": [0], "state": normal(2, 10, 4, dtype=F32)}, ValueError, "state has shape"),
        ({"slots": [0, 1], "accepted": [1, 1]}, ValueError, "accepted needs drafts"),
        ({"room": 2, "accepted": [1]}, ValueError, "accepted has shape"),
        ({"checkpoints": [0, 1]}, ValueError, "checkpoints has shape"),
        ({"room": 0}, ValueError, "drafts has shape .* from 1 to 8 tokens"),
        ({"room": 9}, ValueError, "drafts has shape .* from 1 to 8 tokens"),
        ({"drafts": normal(1, 10, 2, dtype=F32)}, ValueError, "drafts has shape"),
        ({"drafts": normal(2, 10, 2)}, TypeError, "drafts is bfloat16"),
        ({"drafts": normal(2, 10, 4, dtype=F32)[..., ::2]}, ValueError, "each slot must be contiguous"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_bad_options(options, kind, message):
    with refused(message, kind):
        nybble.causal_conv(**conv_call(4, 2, **options))
