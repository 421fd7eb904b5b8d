"""The MTP head that DeepSeek-V3 and GLM store as the layer after their last, against transformers' `MtpModel`."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

import nybble
from support.accuracy import in_bf16
from support.families import FAMILIES
from support.models import oracle_logits, random_model, random_tokens, relative_error
from support.mtp import DRAFTS, draft_logits, started
from support.quantizing import quantized

NAMES = ["deepseek_v3", "glm4_moe", "glm4_moe_lite"]
ALL_EXPERTS = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "n_routed_experts": 2}  # so none can flip


def write_with_head(folder, name):
    """Returns the model and its head as transformers reads them from the folder."""
    config = FAMILIES[name] | ALL_EXPERTS | {"num_nextn_predict_layers": 1}
    hidden, depth = config["hidden_size"], config["num_hidden_layers"]
    random_model(config, seed=1).save_pretrained(folder)
    other, last = load_file(folder / "model.safetensors"), f"model.layers.{depth - 1}."
    head = {key.removeprefix(last): array.clone() for key, array in other.items() if key.startswith(last)}
    generator = torch.Generator().manual_seed(0)
    head["eh_proj.weight"] = torch.randn(hidden, 2 * hidden, generator=generator) * (2 * hidden) ** -0.5
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        head[f"{norm}.weight"] = 1 + 0.2 * torch.randn(hidden, generator=generator)

    random_model(config).save_pretrained(folder)
    arrays = load_file(folder / "model.safetensors")
    head["embed_tokens.weight"] = arrays["model.embed_tokens.weight"]  # the published files have this copy
    arrays |= {f"model.layers.{depth}.{key}": array.bfloat16().float() for key, array in head.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{depth}\."]  # it knows only the published depths
    if name == "glm4_moe_lite":  # whose config class lacks these
        model.config.num_mtp_layers, model.config.mtp_mlp_layer_types = 1, ["sparse"]
    return model, MtpModel.from_pretrained(model)


@torch.inference_mode()
def expected_drafts(model, head, tokens):
    """Logits after `tokens`, and after each of the `DRAFTS`."""
    ids, rows = torch.tensor([[*tokens, *DRAFTS]]), []
    hidden = model(ids[:, : len(tokens) - 1], use_cache=False, output_hidden_states=True).hidden_states[-1]
    for end in range(len(tokens), len(tokens) + len(DRAFTS) + 1):
        last = head.forward_layer(0, hidden, torch.arange(1, end)[None], None, input_ids=ids[:, 1:end])[:, -1:]
        hidden = torch.cat([hidden, last], dim=1)
        rows.append(model.lm_head(last[0, 0]).float().numpy())
    return np.stack(rows)


@pytest.mark.parametrize("name", NAMES)
def test_chained_drafts_have_the_logits_of_transformers(tmp_path, where, name):
    """On a GPU, within 1.5 times the error of transformers' own bf16. On the CPU the last ones cross a page."""
    oracles, ours, exact, rounded = write_with_head(tmp_path, name), [], [], []
    model = nybble.load(tmp_path, device=where, speculate="mtp")
    for length in (2, 7, 63) if where == "cpu" else (2, 7, 11):
        _, request = started(model, random_tokens(FAMILIES[name], length, length))
        ours.append(draft_logits(model, request))
        exact.append(expected_drafts(*oracles, request.tokens))
        rounded.append(expected_drafts(*map(in_bf16, oracles), request.tokens))
    assert relative_error(ours, exact) < (1e-5 if where == "cpu" else 1.5 * relative_error(rounded, exact))


def test_the_head_follows_chunks_and_rounds(tmp_path):
    oracles = write_with_head(tmp_path, "deepseek_v3")
    model = nybble.load(tmp_path, device="cpu")
    model._backend.chunk_tokens = 21
    engine, request = started(model, random_tokens(FAMILIES["deepseek_v3"], 50), stop_tokens=())
    engine._speculator.wanted = lambda request: 3
    for _ in range(5):
        engine.step()
    assert request.drafted == 15
    assert relative_error(draft_logits(model, request), expected_drafts(*oracles, request.tokens)) < 1e-5


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_a_gpu_loads_the_head_only_on_request(tmp_path, device, name):
    write_with_head(tmp_path, name)
    assert nybble.load(tmp_path, device="cuda")._backend.drafter is None


@pytest.mark.parametrize("flags", [(), ("--calibration", "self", "--tokens", 200)], ids=["plain", "calibrated"])
def test_nybble_quantize_copies_a_head_whose_modules_are_named_as_the_packed_ones(tmp_path, flags):
    oracles = write_with_head(tmp_path / "source", "deepseek_v3")
    folder = quantized(tmp_path / "source", tmp_path / "out", "int8", *flags)
    model, tokens = nybble.load(folder, device="cpu", speculate="mtp"), random_tokens(FAMILIES["deepseek_v3"], 9)
    assert (
        1e-4
        < relative_error(model.context().prefill(tokens, all_logits=True), oracle_logits(oracles[0], tokens))
        < 0.05
    )
    _, request = started(model, tokens)
    assert relative_error(draft_logits(model, request), expected_drafts(*oracles, request.tokens)) < 0.05
