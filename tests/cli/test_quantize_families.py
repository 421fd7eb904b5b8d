"""What `nybble quantize` makes of each family, from the files that transformers saves."""

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble.quantization.journal import Journal
from support import qwen4
from support.families import FAMILIES
from support.models import oracle_logits, random_model, random_tokens, relative_error
from support.quantizing import contents, exit_status, quantized

pytest.importorskip("compressed_tensors")

NAMES = ["qwen2", "qwen3_next", "ministral3", "mixtral", "gemma2", "gemma4-small", "gemma4-experts", "phi4-mini"]
NAMES += ["olmo3", "gpt_oss", "glm4_moe", "minimax_m2", "deepseek_v3", "kimi_linear"]
ONLY_FOR_NYBBLE = {"gemma4-experts", "gpt_oss"}


def saved(folder, name):
    oracle = random_model(FAMILIES[name])
    oracle.save_pretrained(folder)
    return oracle


def error(folder, oracle):
    """At the median position, since rounding now and then changes a choice of experts."""
    tokens = random_tokens(oracle.config.get_text_config().to_dict(), 40)
    logits = nybble.load(folder, device="cpu").context(40).prefill(tokens, all_logits=True)
    return np.median(list(map(relative_error, logits, oracle_logits(oracle, tokens))))


def in_transformers(folder, loader=transformers.AutoModelForCausalLM):
    model, report = loader.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", NAMES)
def test_calibrated_in_eight_bits_it_is_still_the_model(tmp_path, name):
    oracle, flags = saved(tmp_path / "source", name), ["--calibration", "self", "--tokens", 400]
    assert 1e-4 < error(quantized(tmp_path / "source", tmp_path / "out", "int8", *flags), oracle) < 0.05


@pytest.mark.parametrize(
    "config",
    [FAMILIES["gemma4-small"], FAMILIES["deepseek_v4"], qwen4.CONFIGS["qwen4"]],
    ids=lambda config: config["model_type"],
)
def test_a_budget_and_an_interruption_where_layers_hand_on_more_than_one_stream(tmp_path, config, monkeypatch):
    (oracle := random_model(config)).save_pretrained(source := tmp_path / "source")
    flags, add = ["--calibration", "self", "--tokens", 300, "--bits", 7.5], Journal.add
    whole = quantized(source, tmp_path / "whole", "int4", *flags)
    assert error(whole, oracle) < 0.7 * error(quantized(source, tmp_path / "plain", "int4"), oracle)

    def add_and_stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", add_and_stop)
    statuses = [exit_status(source, tmp_path / "out", "int4", *flags) for _ in range(config["num_hidden_layers"] + 2)]
    assert statuses == [130] * (len(statuses) - 1) + [0]
    assert contents(tmp_path / "out") == contents(whole)


@pytest.mark.parametrize("keep", [[], ["--keep", "body"]], ids=["body", "head"])
@pytest.mark.parametrize("name", NAMES)
def test_transformers_reads_the_same_model_or_refuses(tmp_path, name, keep):
    oracle = saved(tmp_path / "source", name)
    folder = quantized(tmp_path / "source", tmp_path / "out", "int4", *keep)
    if (name in ONLY_FOR_NYBBLE and not keep) or name == "kimi_linear":
        with pytest.raises(ValueError, match=r"open these (experts|KDA layers) with nybble"):
            in_transformers(folder)
        return
    theirs = in_transformers(folder)
    stacks = [] if keep else [stack for tensor, stack in theirs.named_parameters() if ".experts." in tensor]
    assert all(torch.equal(stack, stack.bfloat16().float()) for stack in stacks)  # it unpacks experts to bf16
    assert error(folder, theirs) < (1e-2 if stacks else 1e-3) < 0.05 < error(folder, oracle)


@pytest.mark.parametrize(("kind", "name"), [("gemma3", "gemma3"), ("mistral3", "ministral3")])
@pytest.mark.parametrize("keep", [[], ["--keep", "body"], ["--keep", "head"]])
def test_a_text_model_within_a_multimodal_one(tmp_path, kind, name, keep):
    oracle, loader = random_model(FAMILIES[name]), transformers.AutoModelForImageTextToText
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    own = {"mm_tokens_per_image": 4} if kind == "gemma3" else {"tie_word_embeddings": False}
    vision = tower | {"image_size": 28, "patch_size": 14}
    whole = loader.from_config(
        transformers.AutoConfig.for_model(kind, text_config=oracle.config.to_dict(), vision_config=vision, **own)
    )
    whole.model.language_model.load_state_dict(oracle.model.state_dict())
    whole.lm_head.load_state_dict(oracle.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "source")
    folder = quantized(tmp_path / "source", tmp_path / "out", "int4", *keep)
    assert error(folder, in_transformers(folder, loader)) < 1e-3 < 0.05 < error(folder, oracle)
