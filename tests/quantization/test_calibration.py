"""The layers' loop and the model's own text, against transformers."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
import torch

import nybble
from nybble.checkpoint import Checkpoint
from nybble.checkpoint.compressed import Scheme
from nybble.engine.eager import CpuBackend
from nybble.loading.precision import quantized_tensors
from nybble.loading.values import gathered
from nybble.models import describe
from nybble.quantization import calibration, samples
from nybble.quantization.gpu_layerwise import GpuLayerwise
from nybble.quantization.grids import Grid
from nybble.quantization.layerwise import Layerwise
from nybble.quantization.sequences import Chunk
from nybble.runtime import driver
from nybble.text import Text, template
from support import qwen4
from support.checkpoints import CHATML, write_tokenizer
from support.families import FAMILIES
from support.models import MOE, ODD, TINY, oracle_logits, random_model, random_tokens, relative_error

CONFIGS = {"dense": TINY["qwen3_5-ratio2"], "odd": ODD["qwen3_5-odd"], **MOE}
CONFIGS |= {name: FAMILIES[name] for name in ("gemma2", "olmo3", "gpt_oss", "deepseek_v3", "kimi_linear")}
CONFIGS |= {name: FAMILIES[name] for name in ("gemma4-small", "gemma4-experts", "deepseek_v4", "glm5_next")}
CONFIGS["qwen4"] = qwen4.CONFIGS["qwen4"]


def layerwise(oracle, folder, where):
    oracle.save_pretrained(folder)
    arrays = (checkpoint := Checkpoint(folder)).tensors()
    architecture = describe(checkpoint.config(), arrays)
    return (
        Layerwise(architecture, arrays) if where == "cpu" else GpuLayerwise(architecture, arrays, driver.Device.get(0))
    )


def run(model, sample):
    chosen, _ = quantized_tensors(model.architecture, "int4", "head")
    grid = Grid(Scheme("int4", None))
    return grid, list(calibration.Calibration(model, dict.fromkeys(chosen, grid), sample).run())


@pytest.mark.parametrize("name", CONFIGS)
def test_the_streams_are_those_of_the_original_and_of_the_result(name, where, tmp_path):
    """The result runs in the CPU's engine, which other tests hold against transformers."""
    config, oracle = CONFIGS[name], random_model(CONFIGS[name])
    model, sample = layerwise(oracle, tmp_path, where), [random_tokens(config, count, count) for count in (66, 1, 9)]
    model.chunk_tokens = 70
    grid, steps = run(model, sample)
    state, head = steps[-1][1], model.put(model.arrays[model.architecture.head.name])

    def error(logits, expected):
        """On a GPU at the median position, since rounding now and then changes a choice of experts."""
        errors = list(map(relative_error, np.asarray(logits), np.concatenate(expected)))
        return max(errors) if where == "cpu" else np.median(errors)

    batches = [Chunk(model, part).batch for part in (sample[:2], sample[2:])]
    original, quantized = (
        model.logits(np.concatenate(list(map(model.head_input, side, batches))), head) for side in state[1:]
    )
    expected, in_bf16 = [oracle_logits(oracle, ids) for ids in sample], oracle.bfloat16()
    bound = 1e-4 if where == "cpu" else 1.5 * error(oracle_logits(in_bf16, sample[0]), expected)
    assert error(original, expected) < bound < error(quantized, expected) / 3

    values = {tensor.name: gathered(tensor, model.arrays, None) for tensor in model.architecture.tensors()}
    for tensor, packed in (pair for results, _ in steps for pair in results.items()):
        values[tensor.name] = np.empty(tensor.shape, np.float32)
        for index in np.ndindex(tensor.shape[:-2]):
            weight = nybble.Weight.from_export(
                grid.export(type(packed)(*(array[index] for array in packed)), tensor.shape[-1])
            )
            values[tensor.name][index] = nybble.dequantize(weight)
    architecture = describe(Checkpoint(tmp_path).config(), model.arrays)
    result = CpuBackend(replace(architecture, mtp=None), values, lambda: None, None)
    assert error(quantized, [result.sequence(66).append(ids, True) for ids in sample]) < bound


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss"])
def test_each_expert_gets_the_moments_of_its_own_hidden_activations(name, where, tmp_path, monkeypatch):
    config, seen = CONFIGS[name], []
    oracle, ids = random_model(config), random_tokens(config, 3 if name == "granitemoe" else 1)
    real, inputs = calibration.round_in_place, []
    monkeypatch.setattr(calibration, "round_in_place", lambda *given: seen.append(given) or real(*given))
    experts = next(module for key, module in oracle.named_modules() if key.endswith(".experts"))
    experts.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    oracle_logits(oracle, ids)
    model = layerwise(oracle, tmp_path, where)
    down = model.architecture.layers[0].mlp.down
    next(calibration.Calibration(model, {down: Grid(Scheme("int4", None))}, [ids]).run())

    x, chosen, shares = inputs
    assert len(seen) == down.shape[0] > len(chosen.unique())  # so one has no tokens
    for expert, (_, _, moments) in enumerate(seen):
        own, gate_up = x[(chosen == expert).any(1)], experts.gate_up_proj[expert]
        hidden = experts._apply_gate(
            own @ gate_up + experts.gate_up_proj_bias[expert] if name == "gpt_oss" else own @ gate_up.T
        )
        hidden = hidden * shares[chosen == expert][:, None] / shares.square().mean().sqrt()
        expected = (hidden.T @ hidden).detach().numpy()
        miss = np.linalg.norm(np.asarray(moments.gram) - expected)
        assert miss <= (1e-5 if where == "cpu" else 0.05) * np.linalg.norm(expected)


def test_a_model_writes_from_its_own_distribution_whether_it_stays_in_memory_or_not(where, tmp_path, monkeypatch):
    oracle = random_model(CONFIGS["dense"] | {"max_position_embeddings": 16})
    model, tokens = layerwise(oracle, tmp_path, where), 500
    sample = samples.written(model, None, tokens, 5, lambda _: None)
    assert tokens - 48 < sum(map(len, sample)) <= tokens
    assert max(map(len, sample)) <= 16
    rows = torch.cat([torch.tensor(oracle_logits(oracle, ids[:-1])) for ids in sample]).log_softmax(-1)
    drawn = rows[range(len(rows)), [token for ids in sample for token in ids[1:]]]
    assert drawn.mean().item() == pytest.approx((rows.exp() * rows).sum(-1).mean().item(), abs=0.2)

    sample, held, load = samples.written(model, None, 12, 5, lambda _: None), [], model._load
    linears = [layer.mlp.out_proj for layer in model.architecture.layers]
    monkeypatch.setattr(model, "_load", lambda part: load(part) or held.append(sum(bool(x.weights) for x in linears)))
    monkeypatch.setattr(model, "free_bytes", lambda: 0)
    assert samples.written(model, None, 12, 5, lambda _: None) == sample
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
