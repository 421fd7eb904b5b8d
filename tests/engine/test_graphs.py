"""Models on a GPU as graphs of the public ops, and their hand-overs to and from the megakernel."""

import signal
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import nybble
from nybble.engine import gpu as engine
from nybble.engine import graphs
from support.accuracy import Case, tokens_that_rounding_spares
from support.engine import CONFIGS, HYBRID, ONE_LAYER, ONE_MOE_LAYER, case, emulated, next_token, prefilled, whole_case
from support.models import MOE, ODD, TINY, random_model, relative_error


@pytest.fixture
def launches(monkeypatch):
    """The number of tokens in each replay of a graph."""

    def counting(self, segments, *rest):
        counts.append(sum(len(segment.tokens) for segment in segments))
        return run(self, segments, *rest)

    counts, run = [], graphs.Graphs.run
    monkeypatch.setattr(graphs.Graphs, "run", counting)
    return counts


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(device, name, launches):
    whole = whole_case(name, emulated(device))
    whole.check(whole.model().context(100).prefill(whole.tokens, all_logits=True))
    assert launches == [len(whole.tokens)]


@pytest.mark.parametrize("name", MOE)
def test_mixtures_over_many_tokens(gpu, name):
    """Near ties between experts fall either way, in transformers' bf16 too, and only many of them can be compared."""
    long = case(name, 1500)
    long.check(long.model().context(1500).prefill(long.tokens, all_logits=True))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_sequence_changes_path_at_any_token(device, name, monkeypatch, launches):
    """Two sequences take opposite paths, so each token sees a change in both directions."""
    whole = whole_case(name, emulated(device))
    if name == "pages-of-16":  # with just two value heads, one fragile head decides a position
        oracle = random_model(CONFIGS[name])
        whole = Case.of(CONFIGS[name], oracle, tokens_that_rounding_spares(CONFIGS[name], oracle, 70))
    model, tokens = whole.model(), whole.tokens[: 4 if emulated(device) else None]
    contexts, rows = [model.context(100), model.context(100)], [[], []]
    for i, token in enumerate(tokens):
        for j, context in enumerate(contexts):
            monkeypatch.setattr(engine, "_SHORT_PROMPT", (i + j) % 2)
            rows[j].append(context.step(token))
    assert launches == [1] * len(tokens)
    for logits in rows:
        whole.check(np.stack(logits))
    assert relative_error(*rows) <= 1.5 * whole.bf16_error


DECLINED = [
    (ODD["qwen3_5-odd"], "head_dim is 24, but the megakernel needs a multiple of 16"),
    ({**TINY[HYBRID], "linear_value_head_dim": 24}, "linear_value_head_dim is 24"),
    ({**ONE_LAYER, "hidden_size": 5, "intermediate_size": 70000}, "too wide"),
    ({**ONE_MOE_LAYER, "intermediate_size": 12}, "an expert's width is 12"),
    ({**ONE_MOE_LAYER, "intermediate_size": 8, "num_local_experts": 513}, "number of experts is 513"),
    ({**ONE_MOE_LAYER, "num_local_experts": 20, "num_experts_per_tok": 17}, "num_experts_per_tok is 17"),
]


@pytest.mark.parametrize(("config", "reason"), DECLINED, ids=[reason.split(",")[0] for _, reason in DECLINED])
def test_a_model_that_the_megakernel_declines_decodes_from_graphs(device, config, reason):
    source = (Case.separated if "num_local_experts" in config else Case.random)(config, 8)
    model, options = source.model(), {"temperature": 2.0, "top_k": 20, "top_p": 0.9, "repetition_penalty": 3, "seed": 5}
    assert reason in model._backend.declined
    assert model.blocks is None
    context = model.context(12)
    rows = [*context.prefill(source.tokens[:6], all_logits=True), *map(context.step, source.tokens[6:])]
    source.check(np.stack(rows))

    stepped, history, logits = context.copy(), list(source.tokens), rows[-1]
    for token in context.decode(3, **options):
        assert token == next_token(logits, history, **options)
        history.append(token)
        logits = stepped.step(token)
    assert len(history) == len(context) == 11


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ODD["llama-odd"], "head_dim is 10, but on a GPU it must be a multiple of 8"),
        ({**TINY[HYBRID], "linear_key_head_dim": 132}, "linear_key_head_dim is 132"),
        ({**TINY[HYBRID], "linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim is 5"),
        ({**ONE_MOE_LAYER, "num_local_experts": 33, "num_experts_per_tok": 33}, "num_experts_per_tok is 33"),
    ],
)
def test_sizes_beyond_the_ops_are_named_before_any_weight_is_read(device, config, message):
    class Unreadable(dict):
        def __getitem__(self, name):
            pytest.fail(f"{name} was read")

    with pytest.raises(ValueError, match=message):
        nybble.Model.from_arrays(config, Unreadable(random_model(config).named_parameters()), device="cuda")


@pytest.mark.parametrize("name", ["pages-of-16", "group-of-12"])
def test_chunks_of_any_size(device, name, launches):
    long = case(name, 210 if emulated(device) else 2300)
    ends = [0, 1, 6, 7, 9, 73, 74, 78, 143, len(long.tokens) - 2, len(long.tokens)]
    context = long.model().context(len(long.tokens))
    long.check(np.concatenate([context.prefill(long.tokens[a:b], all_logits=True) for a, b in pairwise(ends)]))
    assert launches == [5, 64, 4, 65, 65 if emulated(device) else 2155]


def test_a_long_prompt_goes_in_chunks(device, monkeypatch, launches):
    monkeypatch.setattr(graphs, "_MOST_TOKENS", 64)
    monkeypatch.setattr(engine, "_ALL_LOGITS_BYTES", 4 * 259 * 65)
    source = case(HYBRID)
    context, last = prefilled(source.model(), source.tokens)
    assert launches == [64, 6]
    context.reset()
    rows = context.prefill(source.tokens, all_logits=True)
    assert launches[2:] == [64, 6]
    source.check(rows)
    source.check(np.vstack([rows[:-1], last]))
    assert context.decode(1) == [rows[-1].argmax()]


def test_bits_do_not_depend_on_the_capacity_or_on_earlier_prompts(device):
    source = case("qwen3")
    arrays = {name: array.clone() for name, array in source.arrays.items()}
    arrays["model.embed_tokens.weight"][7, 3] = float("nan")
    model, tokens = nybble.Model.from_arrays(source.config, arrays, device="cuda"), [1, 2, 3, 4, 5]
    context, expected = prefilled(model, tokens, capacity=4096)
    with pytest.raises(RuntimeError, match="NaN"):
        context.prefill([7] * 9)
    context.reset()
    np.testing.assert_array_equal(context.prefill(tokens), expected)
    np.testing.assert_array_equal(prefilled(model, tokens, capacity=5)[1], expected)


@pytest.mark.parametrize(("a_log", "length"), [(4.0, 64), (-14.0, 256)], ids=["forgets-at-once", "never-forgets"])
def test_extreme_decays(device, a_log, length):
    model = random_model(CONFIGS[HYBRID])
    model.model.layers[0].linear_attn.A_log.fill_(a_log)
    extreme = Case.of(CONFIGS[HYBRID], model, [7] * (64 if emulated(device) else length))
    extreme.check(extreme.model().context(length).prefill(extreme.tokens, all_logits=True))


def test_an_interrupt_during_a_launch_leaves_a_consistent_context(device, monkeypatch, request):
    # A process that was started in the background ignores the signal.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def interrupted(*arguments):
        logits = run(*arguments)
        signal.raise_signal(signal.SIGINT)
        return logits

    monkeypatch.setattr(graphs, "_MOST_TOKENS", 64)
    source, run = case(HYBRID), graphs.Graphs.run
    model = source.model()
    context = model.context(100)
    with monkeypatch.context() as patch:
        patch.setattr(graphs.Graphs, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            context.prefill(source.tokens)
    assert len(context) == 64
    np.testing.assert_array_equal(context.step(9), prefilled(model, source.tokens[:64])[0].step(9))
