"""The layers' loop and the model's own text, against transformers."""

from datetime import datetime

import numpy as np
import pytest
import torch

import nybble
from nybble.checkpoint import Checkpoint
from nybble.checkpoint.compressed import Scheme
from nybble.engine import memory
from nybble.loading.precision import quantized_tensors
from nybble.models import describe
from nybble.quantization import calibration, samples
from nybble.quantization.grids import Grid
from nybble.quantization.layerwise import Layerwise
from nybble.text import Text, template
from support.checkpoints import CHATML, write_tokenizer
from support.models import MOE, ODD, TINY, arrays_of, oracle_logits, random_model, random_tokens, relative_error

CONFIGS = {"dense": TINY["qwen3_5-ratio2"], "odd": ODD["qwen3_5-odd"], **MOE}


def layerwise(config, oracle):
    arrays = {name: array.numpy().copy() for name, array in arrays_of(oracle).items()}
    return Layerwise(describe(config, arrays), arrays)


def run(model, sample):
    chosen, _ = quantized_tensors(model.architecture, "int4", "head")
    grid = Grid.of(Scheme("int4", None))
    return grid, list(calibration.Calibration(model, dict.fromkeys(chosen, grid), sample).run())


@pytest.mark.parametrize("name", CONFIGS)
def test_the_streams_are_those_of_the_original_and_of_the_result(name, monkeypatch):
    monkeypatch.setattr(calibration, "_CHUNK_TOKENS", 140)
    config, oracle = CONFIGS[name], random_model(CONFIGS[name])
    model, sample = layerwise(config, oracle), [random_tokens(config, count, count) for count in (70, 1, 33)]
    grid, steps = run(model, sample)
    state = steps[-1][1]

    def error(stream):
        return relative_error(model.logits(stream), np.concatenate([oracle_logits(oracle, ids) for ids in sample]))

    assert error(state.original) < 1e-4 < 0.01 < error(state.quantized)
    for tensor, packed in (pair for results, _ in steps for pair in results.items()):
        for index in np.ndindex(tensor.shape[:-2]):
            weight = grid.weight(type(packed)(*(array[index] for array in packed)), tensor.shape[-1])
            arrays_of(oracle)[tensor.name][index].copy_(torch.tensor(nybble.dequantize(weight)))
    assert error(state.quantized) < 1e-4


def test_each_expert_gets_the_moments_of_its_own_hidden_activations(monkeypatch):
    config, seen = MOE["granitemoe"], []
    oracle, ids = random_model(config), random_tokens(config, 3)
    real, inputs = calibration.round_in_place, []
    monkeypatch.setattr(calibration, "round_in_place", lambda *given: seen.append(given) or real(*given))
    experts = oracle.model.layers[0].block_sparse_moe.experts
    experts.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    oracle_logits(oracle, ids)
    model = layerwise(config, oracle)
    down = model.architecture.layers[0].mlp.down
    next(calibration.Calibration(model, {down: Grid.of(Scheme("int4", None))}, [ids]).run())

    x, chosen, shares = inputs
    assert len(seen) == 7 > len(chosen.unique())  # so one has no tokens
    for expert, (_, _, moments) in enumerate(seen):
        gate, up = (x[(chosen == expert).any(1)] @ experts.gate_up_proj[expert].T).chunk(2, dim=1)
        hidden = torch.nn.functional.silu(gate) * up * shares[chosen == expert][:, None] / shares.square().mean().sqrt()
        np.testing.assert_allclose(moments.gram, hidden.T @ hidden, rtol=1e-3, atol=1e-5)


def test_a_model_writes_from_its_own_distribution_whether_it_stays_in_memory_or_not(monkeypatch):
    config = CONFIGS["dense"] | {"max_position_embeddings": 16}
    oracle = random_model(config)
    model = layerwise(config, oracle)
    sample = samples.written(model, None, 1200, 5, lambda _: None)
    assert 1100 < sum(map(len, sample)) <= 1200
    assert max(map(len, sample)) <= 16
    rows = torch.cat([torch.tensor(oracle_logits(oracle, ids[:-1])) for ids in sample]).log_softmax(-1)
    drawn = rows[range(len(rows)), [token for ids in sample for token in ids[1:]]]
    assert drawn.mean().item() == pytest.approx((rows.exp() * rows).sum(-1).mean().item(), abs=0.2)

    held, load = [], model._load
    linears = [layer.mlp.out_proj for layer in model.architecture.layers]
    monkeypatch.setattr(model, "_load", lambda part: load(part) or held.append(sum(bool(x.weights) for x in linears)))
    monkeypatch.setattr(memory, "available", lambda: 0)
    assert samples.written(model, None, 1200, 5, lambda _: None) == sample
    assert set(held) == {1}


def test_prompts_do_not_change_with_the_date(tmp_path, monkeypatch):
    folder = write_tokenizer(tmp_path, chat_template="{{ strftime_now('%d %B %Y') }}" + CHATML)
    text, model = Text.find(Checkpoint(folder)), describe(TINY["llama"])

    def question(year):
        monkeypatch.setattr(template, "datetime", type("Clock", (), {"now": lambda *_: datetime(year, 1, 1)}))
        prompts = samples.prompts(text, model, np.random.default_rng(0))
        return text.decode([next(prompts) for _ in range(3)][-1])

    assert question(2030) == question(2031)
    assert "<|im_start|>user" in question(2030)


def test_a_share_of_a_long_text_comes_from_all_over_it(tmp_path):
    text, model = Text.find(Checkpoint(write_tokenizer(tmp_path))), describe(TINY["llama"])
    documents = ["".join(letter * 5000 for letter in "abcd")]
    sample = samples.from_documents(documents, text, model, 9000, 0)
    assert sum(map(len, sample)) == 9000
    assert {text.decode(ids[:1]) for ids in sample} == set("abcd")
    assert sample == samples.from_documents(documents, text, model, 9000, 0)
    assert sample != samples.from_documents(documents, text, model, 9000, 1)
