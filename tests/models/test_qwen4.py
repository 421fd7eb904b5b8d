"""Qwen4, Qwen4-MoE and Qwen3.8-Flash-Next against transformers, past their indexers' budgets."""

import copy
import itertools
import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
from nybble.engine import speculation
from nybble.engine.limits import check_gpu_limits
from nybble.engine.memory import parameters
from nybble.engine.speculation import Policy
from nybble.engine.speed import bytes_per_token
from nybble.engine.summary import decline_reason, summarize
from nybble.models import describe
from support import shapes
from support.accuracy import Case, in_bf16
from support.checkpoints import write_model
from support.engine import emulated
from support.errors import refused
from support.models import arrays_of, oracle_logits, random_model, relative_error
from support.mtp import DRAFTS, draft_logits, started
from support.quantizing import exit_status, quantized
from support.qwen4 import CONFIGS, case_of, expected_drafts, oracle_of, tokens_with_eos, write_with_head
from support.ranks import logits_of, on_cpu_ranks
from support.replies import check_in_a_batch, check_reply

NEXT = "qwen4_exp"
TABLE = "model.layers.1.ple.ple_embedding."
each_model = pytest.mark.parametrize("name", CONFIGS)


def loaded(name, **options):
    return nybble.Model.from_arrays(CONFIGS[name], oracle_of(name).state_dict(), device="cpu", **options)


def errors(model, oracle, length=80):
    """In two chunks that divide a group, and then token by token."""
    tokens, context = tokens_with_eos(CONFIGS[NEXT], length), model.context()
    chunks = (context.prefill(part, all_logits=True) for part in (tokens[:1], tokens[1:34], tokens[34:-10]))
    logits = [*itertools.chain(*chunks), *map(context.step, tokens[-10:])]
    return list(map(relative_error, logits, oracle_logits(oracle, tokens)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Flash-Next's config and tensors, as transformers writes them."""
    oracle_of(NEXT).save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


@each_model
def test_saved_files_and_a_state_dict(tmp_path, name):
    oracle_of(name).save_pretrained(tmp_path, max_shard_size="40KB")
    for model in nybble.load(tmp_path, device="cpu"), loaded(name):
        assert max(errors(model, oracle_of(name))) < 1e-4
    assert "no phases for" in decline_reason(summarize(str(tmp_path)))


@each_model
def test_a_multimodal_checkpoint_loads_as_its_text_model(tmp_path, name):
    oracle, tower = oracle_of(name), {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        name,
        text_config=oracle.config.to_dict(),
        vision_config=tower | {"out_hidden_size": 40, "num_position_embeddings": 4},
        tie_word_embeddings=oracle.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(oracle.model.state_dict())
    whole.lm_head.load_state_dict(oracle.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    assert max(errors(nybble.load(tmp_path, device="cpu"), oracle, 50)) < 1e-4


def test_every_tensor_matters():
    """Otherwise the comparisons could pass with a part left out."""
    oracle, tokens = random_model(CONFIGS[NEXT]), tokens_with_eos(CONFIGS[NEXT], 40)
    expected = oracle_logits(oracle, tokens)
    for tensor, weight in arrays_of(oracle).items():
        if weight.is_floating_point() and re.search(r"\.ple\.|indexer|layers.1.attn_hyper|_mixer", tensor):
            kept = weight.clone()
            weight.copy_(kept.flip(0))
            assert relative_error(oracle_logits(oracle, tokens), expected) > 1e-3, tensor
            weight.copy_(kept)


@each_model
def test_in_a_batch_and_after_a_prefix_hit(name):
    model, options = loaded(name, prefix_cache=True), {"max_tokens": 6, "logprobs": 2, "stop_tokens": ()}
    prompts = [tokens_with_eos(CONFIGS[name], count, count) for count in (1, 62, 110)]
    prompts.append(prompts[-1][:64] + prompts[1][:9])
    replies = [*model.generate_batch(prompts[:3], **options), model.generate(prompts[3], **options)]
    for prompt, reply in zip(prompts, replies, strict=True):
        check_reply(oracle_of(name), prompt, options, reply)
    assert replies[3].cached_tokens == 64


def draft_from(monkeypatch, truth, counts):
    """Every round has 7 drafts, of which so many in turn are right."""
    counts = itertools.cycle(counts)

    def drafts(tokens, count):
        right = next(counts)
        return [token + (i == right) for i, token in enumerate([*truth[len(tokens) :], *[0] * count][:count])]

    monkeypatch.setattr(speculation, "ngram_drafts", drafts)
    monkeypatch.setattr(Policy, "drafts", lambda self, tokens, most: most)


@each_model
def test_rejected_drafts_leave_no_trace(monkeypatch, name):
    prompt, options = tokens_with_eos(CONFIGS[name], 45), {"max_tokens": 37, "logprobs": 2, "stop_tokens": ()}
    options |= {"logit_bias": {282: float("-inf")}}
    draft_from(monkeypatch, prompt + loaded(name, speculate=None).generate(prompt, **options).tokens, range(8))
    reply = loaded(name, speculate="ngram").generate(prompt, **options)
    check_reply(oracle_of(name), prompt, options, reply)
    assert reply.accepted == 28


def test_the_mtp_head(tmp_path, where):
    """Its drafts complete groups. On a GPU they stay within the budget, where rounding cannot change a choice."""
    oracles = write_with_head(tmp_path, CONFIGS["qwen4_moe"] | {"num_experts": 2})
    model, ours, exact, rounded = nybble.load(tmp_path, device=where, speculate="mtp"), [], [], []
    for length in (2, 7, 14, 63) if where == "cpu" else (2, 7, 14):
        _, request = started(model, tokens_with_eos(CONFIGS[NEXT], length, length))
        ours += [draft_logits(model, request) for _ in range(2)]  # the first must leave no trace
        exact += [expected_drafts(*oracles, request.tokens, DRAFTS)] * 2
        rounded += [expected_drafts(*map(in_bf16, oracles), request.tokens, DRAFTS)] * 2
    assert relative_error(ours, exact) < (1e-5 if where == "cpu" else 1.5 * relative_error(rounded, exact))


def test_the_mtp_head_follows_chunks_and_rounds(tmp_path):
    oracles = write_with_head(tmp_path, CONFIGS["qwen4_moe"])
    model = nybble.load(tmp_path, device="cpu")
    model._backend.chunk_tokens = 21
    engine, request = started(model, tokens_with_eos(CONFIGS[NEXT], 50), stop_tokens=())
    engine._speculator.wanted = lambda request: 3
    for _ in range(5):
        engine.step()
    assert request.drafted == 15
    assert relative_error(draft_logits(model, request), expected_drafts(*oracles, request.tokens, DRAFTS)) < 1e-5


@each_model
def test_on_several_ranks(tmp_path, name):
    oracle_of(name).save_pretrained(tmp_path)
    tokens = tokens_with_eos(CONFIGS[name], 44)
    for ranks in 2, 4:
        logits = on_cpu_ranks(tmp_path, ranks, lambda model: logits_of(model, tokens))[0]
        assert max(map(relative_error, logits, oracle_logits(oracle_of(name), tokens))) < 1e-4


def test_an_fp8_table_has_one_scale(tmp_path, saved):
    """As it is published, beside experts in FP8."""
    (config, arrays), oracle = copy.deepcopy(saved), copy.deepcopy(oracle_of(NEXT))
    shards = [f"{TABLE}ngram_embedding.shard_{i}.weight" for i in range(3)]
    arrays |= {name: (arrays[name] * 32).to(torch.float8_e4m3fn) for name in shards}
    arrays[f"{TABLE}ngram_embedding.weight_scale"] = torch.tensor([3 / 64], dtype=torch.bfloat16)
    values = arrays_of(oracle)
    values[f"{TABLE}ngram_embedding.weight"].copy_(torch.cat([arrays[name].float() for name in shards]) * 3 / 64)
    for name, stack in values.items():
        if ".experts." in name:
            stack.copy_((stack * 64).to(torch.float8_e4m3fn).float() / 64)
    for name in [name for name in arrays if ".experts." in name]:
        arrays[name] = (arrays[name] * 64).to(torch.float8_e4m3fn)
        arrays[f"{name}_scale_inv"] = torch.full((*arrays[name].shape[:-2], 1, 1), 1 / 64)
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    assert max(errors(nybble.load(write_model(tmp_path, config, arrays, 2), device="cpu"), oracle, 50)) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ngram_embedding.shard_1.weight": None}, "shard_2.weight, but .* without a gap"),
        ({"ngram_embedding.shard_2.weight": None}, "is a shard missing"),
        ({"ngram_embedding.shard_0.weight_scale": torch.ones(1)}, "at most one scale"),
        ({"ngram_embedding.shard_0.weight": torch.ones(86, 11)}, "must be rows of 12"),
        ({"ngram_embedding.weight_scale": torch.ones(2)}, "one finite float"),
        ({"layer_multipliers": None}, "layer_multipliers is missing"),
        ({"layer_multipliers": torch.ones(3)}, r"must be int64\[3\]"),
        ({"ngram_heads_offsets": torch.arange(4)}, "must follow those before"),
    ],
)
def test_a_broken_table_is_refused(tmp_path, saved, change, message):
    arrays = saved[1] | {TABLE + name: value for name, value in change.items()}
    write_model(tmp_path, saved[0], {name: value for name, value in arrays.items() if value is not None})
    with refused(message):
        nybble.load(tmp_path, device="cpu")


def test_a_row_that_cannot_be_read_is_an_error(tmp_path, saved, where):
    arrays = {name: value * np.nan if "shard_0" in name else value for name, value in saved[1].items()}
    model = nybble.load(write_model(tmp_path, saved[0], arrays), device=where)
    with pytest.raises(ValueError, match="row"):
        model.generate([1, 2], max_tokens=1)
    with pytest.raises(ValueError, match="row"):
        model.context(8).prefill([1, 2])


def test_an_update_needs_a_model_without_a_table():
    other, model = random_model(CONFIGS["qwen4"], seed=1), loaded("qwen4")
    model.update(other.state_dict())
    assert max(errors(model, other, 50)) < 1e-4
    with refused("cannot be updated"):
        loaded(NEXT).update(oracle_of(NEXT).state_dict())


def test_quantized_while_loading_and_by_the_command(tmp_path, capsys):
    """At the median position, since rounding now and then changes a choice."""
    (oracle := oracle_of(NEXT)).save_pretrained(source := tmp_path / "source")
    assert exit_status(source, tmp_path / "out", "int8", "--calibration", "self") == 1
    assert "cannot calibrate a model with an n-gram table" in capsys.readouterr().err
    for model in loaded(NEXT, quantize="int8"), nybble.load(quantized(source, tmp_path / "out", "int8"), device="cpu"):
        assert 1e-4 < np.median(errors(model, oracle, 50)) < 0.05


def test_transformers_reads_what_the_command_writes_unless_it_has_a_table(tmp_path):
    pytest.importorskip("compressed_tensors")
    for name in "qwen4", NEXT:
        oracle_of(name).save_pretrained(tmp_path / name / "source")
        quantized(tmp_path / name / "source", tmp_path / name / "out", "int8")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "qwen4/out", dtype=torch.float32)
    assert np.median(errors(nybble.load(tmp_path / "qwen4/out", device="cpu"), theirs, 50)) < 2e-3
    with pytest.raises(ValueError, match="open this n-gram table with nybble"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / NEXT / "out")


@pytest.mark.parametrize("kind", ["qwen4_text", "qwen4_moe_text"])
def test_defaults_are_those_of_transformers(kind):
    given = {"ple_layer_ids": [2], "eos_token_id": 1} if "moe" in kind else {}
    published = transformers.AutoConfig.for_model(kind, **given).to_dict()
    sizes = r"model_type|vocab_size|hidden_size|.*intermediate_size|num_(hidden|attention|experts).*|linear_num.*"
    assert describe({key: published[key] for key in published if re.fullmatch(sizes, key)} | given) == describe(
        published
    )
    check_gpu_limits(describe(published))


def test_the_published_size():
    """Its makers count 125 billion parameters, beside the table."""
    architecture = describe(shapes.QWEN3_8_FLASH_NEXT)
    assert int(parameters(architecture) / 1e9) == 125
    check_gpu_limits(architecture)
    cached = bytes_per_token(architecture, 10_001) - bytes_per_token(architecture, 0)
    assert cached == 12 * 2 * (2049 * 2 * 2 * 256 + 2500 * 128)


@pytest.mark.parametrize(
    "change",
    [
        {"hc_count": 9},
        {"hc_lowrank": 12},
        {"indexer_kv_heads": 2},
        {"indexer_budget": None},
        {"indexer_head_dim": 8},
        {"indexer_compress_ratio": 3},
        {"output_gate_type": "tanh"},
        {"ple_layer_ids": [0]},
        {"ple_embed_dim": 50},
        {"ngram_size": 9},
        {"eos_token_id": None},
        {"mlp_only_layers": [1]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_settings_that_are_not_honoured_are_refused_by_name(change):
    with refused(next(iter(change))):
        describe(CONFIGS[NEXT] | change)


@each_model
def test_from_graphs(device, name):
    case = case_of(name, 68)
    context = case.model().context(70)
    chunks = (context.prefill(part, all_logits=True) for part in (case.tokens[:50], case.tokens[50:65]))
    case.check(np.stack([*itertools.chain(*chunks), *map(context.step, case.tokens[65:])]))


@each_model
def test_a_batch_on_both_sides_of_the_budget(device, name):
    check_in_a_batch(case_of(name, 68), [3, 23, 32] if emulated(device) else [1, 3, 19, 23, 32, 63, 64, 67])


@pytest.mark.parametrize("device", ["emulated-70"], indirect=True)
def test_from_graphs_without_bfloat16(device):
    case = case_of(NEXT, 68)
    case.check(case.model().context(30).prefill(case.tokens[:24], all_logits=True))


def test_with_low_bit_weights_even_in_the_mixes(device):
    """The rows that inject stay floats, and so are a matrix of their own. transformers has the same values."""
    case = case_of(NEXT, 68)
    arrays, weights = arrays_of(oracle := random_model(case.config)), {}
    for name in filter(re.compile(r".*(_proj|_down|_up)\.weight").fullmatch, arrays):
        weights[name] = nybble.quantize(arrays[name].numpy(), "int4")
        arrays[name].copy_(torch.tensor(nybble.dequantize(weights[name])))
    case = Case.of(case.config, oracle, case.tokens[:16])
    case.arrays |= weights
    case.check(case.model().context(16).prefill(case.tokens, all_logits=True))


def test_a_batch_and_drafts_on_a_gpu(device, monkeypatch):
    """The n-grams are of tokens that the host has not seen yet. Within the budget, no choice can flip."""
    case, options = case_of(NEXT, 68), {"max_tokens": 6, "logprobs": 2, "stop_tokens": ()}
    oracle, prompts = random_model(case.config), [case.tokens[:1], case.tokens[3:12], case.tokens[20:23]]
    for prompt, reply in zip(prompts, case.model().generate_batch(prompts, **options), strict=True):
        check_reply(oracle, prompt, options, reply, "cuda")
    options |= {"max_tokens": 8, "logit_bias": {9: 50.0}}
    draft_from(monkeypatch, prompts[1] + [9] * 8, [1, 3, 0])
    reply = case.model(speculate="ngram").generate(prompts[1], **options)
    check_reply(oracle, prompts[1], options, reply, "cuda")
    assert reply.accepted == 4


def test_a_layer_of_each_kind_at_its_published_width(any_gpu):
    """Past the budget of 2,048 tokens. The experts, the vocabulary and the table are fewer."""
    config = shapes.QWEN3_8_FLASH_NEXT | {"num_hidden_layers": 2, "full_attention_interval": 2, "ple_layer_ids": [1]}
    config |= {"vocab_size": 4096, "eos_token_id": 5, "num_experts": 10, "ngram_vocab_size_base": 5000}
    case = Case.of(config, random_model(config, device="cuda"), tokens_with_eos(config, 2600))
    context = case.model().context(2600)
    case.check(
        np.stack([*context.prefill(case.tokens[:2590], all_logits=True), *map(context.step, case.tokens[2590:])])
    )
