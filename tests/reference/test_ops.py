import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from nybble.reference.activations import sigmoid, silu, softplus
from nybble.reference.attention import Scoring, attend_one, attention
from nybble.reference.norms import l2_norm, rms_norm
from nybble.reference.paged import look_up, turn_halves
from nybble.reference.recurrent import Batch, Tokens, causal_conv, steps
from support.models import relative_error


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


def one_sequence(tokens):
    return Batch(offsets=np.array([0, tokens]), slots=np.array([0]))


def delta_rule(q, k, v, log_decay, beta, state):
    pool = state[None].copy()
    return steps(Tokens.of(q, k, v, log_decay[..., None], beta), one_sequence(len(q)), pool), pool[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("ours", "theirs"), [(sigmoid, torch.sigmoid), (silu, F.silu), (softplus, F.softplus)])
def test_activations_do_not_overflow(ours, theirs):
    x = np.array([-1e30, -200, -20, -1, 0, 0.5, 20, 200, 1e30], np.float32)
    assert ours(x).dtype == np.float32
    np.testing.assert_allclose(ours(x), theirs(torch.tensor(x)), rtol=1e-6)


def test_rms_norm(normal):
    x, weight = normal(3, 5, 14), normal(14)
    expected = F.rms_norm(torch.tensor(x), [14], torch.tensor(weight) + 1, eps=0.1)
    assert relative_error(rms_norm(x, weight, eps=0.1, offset=1), expected) < 1e-6


def test_rotary_is_a_complex_product_even_far_out(normal):
    x, positions, frequencies = normal(2, 3, 10), [5, 200_001], [0.7, 0.3, 0.001]
    turned = (x[..., :3] + 1j * x[..., 3:6]) * np.exp(1j * np.outer(positions, frequencies))[:, None]
    expected = np.concatenate([turned.real, turned.imag, x[..., 6:]], axis=-1)
    angles, _ = look_up(np.array(frequencies), np.array(positions))
    assert relative_error(turn_halves(x, angles), expected) < 1e-6


@pytest.mark.parametrize("count", [1, 4, 9])
def test_attention(normal, count):
    q, k, v = normal(9, 6, 8), normal(9, 2, 8), normal(9, 2, 8)
    by_head = (torch.tensor(x).transpose(0, 1) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True, scale=0.4, enable_gqa=True).transpose(0, 1)
    assert relative_error(attention(q[-count:], k, v, scale=0.4), expected[-count:]) < 1e-6


@pytest.mark.parametrize("length", [1, 512, 1100], ids=["one key", "one block", "three blocks"])
def test_one_query_with_a_cap_and_sinks(normal, length):
    q, k, v, sinks = normal(6, 128), normal(length, 2, 128), normal(length, 2, 24), normal(6) + 4
    keys, values = (torch.tensor(x).double().repeat_interleave(3, dim=1) for x in (k, v))
    scores = 3 * torch.tanh(torch.einsum("hd,shd->hs", torch.tensor(q).double(), keys) * 0.2 / 3)
    weights = torch.cat([scores, torch.tensor(sinks)[:, None]], dim=1).softmax(1)[:, :-1]
    expected = torch.einsum("hs,shd->hd", weights, values)
    assert relative_error(attend_one(q, k, v, Scoring(0.2, 3.0, sinks)), expected) < 2e-6


@pytest.mark.parametrize("taps", [1, 2, 4])
def test_causal_conv_carries_its_state(normal, taps):
    x, weight = normal(7, 5), normal(5, taps)
    expected = F.conv1d(torch.tensor(x.T), torch.tensor(weight[:, None]), padding=taps - 1, groups=5).T[:7]
    pool = np.zeros((1, 5, taps - 1), np.float32)
    parts = [causal_conv(part, weight, one_sequence(len(part)), pool) for part in np.split(x, [1, 3])]
    assert relative_error(np.concatenate(parts), expected) < 1e-6


@pytest.mark.parametrize(
    ("count", "decay", "identical", "width"),
    [(3, 0.5, False, 5), (64, 1e-12, False, 5), (256, 0.9999, True, 5), (3, 0.5, False, 2048)],
    ids=["short", "forgetful", "identical", "in two blocks"],
)
def test_delta_rule(normal, count, decay, identical, width):
    q, k, v, beta = normal(count, 2, 8), normal(count, 2, 8), normal(count, 6, width), sigmoid(normal(count, 6))
    if identical:
        q, k, v, beta = (np.repeat(x[:1], count, axis=0) for x in (q, k, v, beta))
    log_decay, state = np.full((count, 6), np.log(decay), np.float32), normal(6, width, 8)
    y, new_state = delta_rule(l2_norm(q) * 8**-0.5, l2_norm(k), v, log_decay, beta, state)

    inputs = (torch.tensor(x)[None] for x in (q.repeat(3, axis=1), k.repeat(3, axis=1), v, log_decay, beta))
    expected, expected_state = torch_recurrent_gated_delta_rule(
        *inputs, initial_state=torch.tensor(state).mT[None], output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    assert relative_error(y, expected[0]) < 1e-5
    assert relative_error(new_state, expected_state[0].mT) < 1e-5


def test_delta_rule_predicts_from_the_decayed_state():
    """With k = q = 1, v = 1, beta = 0.5 and decay 0.5, the state follows s -> s / 4 + 1 / 2."""
    ones, half = np.ones((3, 1, 1), np.float32), np.full((3, 1), 0.5, np.float32)
    y, _ = delta_rule(ones, ones, ones, np.log(half), half, np.zeros((1, 1, 1), np.float32))
    np.testing.assert_allclose(y.ravel(), [1 / 2, 5 / 8, 21 / 32], rtol=1e-6)
