"""Small models of Qwen4's family, whose indexers must choose from the 20th token on."""

import functools
import sys
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from support.accuracy import Case
from support.models import arrays_of, oracle_logits, random_model

EOS = 5
_COMMON = {
    **{"vocab_size": 283, "hidden_size": 40, "num_hidden_layers": 2, "max_position_embeddings": 512},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "full_attention_interval": 2},
    **{"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_num_value_heads": 4, "linear_value_head_dim": 16},
    **{"indexer_n_heads": 9, "indexer_kv_heads": 1, "indexer_head_dim": 24, "indexer_budget": 16},
    **{"indexer_compress_ratio": 4, "hc_lowrank": 16, "tie_word_embeddings": False},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5},
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 16,
}
_NGRAMS = {"ngram_vocab_size_base": 50, "heads_per_ngram": 2, "split_ngram_parts": 3, "ple_embed_dim": 48}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "partial_rotary_factor": 0.25}

CONFIGS = {
    "qwen4": _COMMON
    | {"model_type": "qwen4_text", "intermediate_size": 56, "hc_count": 3, "tie_word_embeddings": True}
    | {"rope_parameters": _YARN | {"rope_theta": 1e3}, "attention_bias": True},
    "qwen4_moe": _COMMON
    | _EXPERTS
    | _NGRAMS
    | {"model_type": "qwen4_moe_text", "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    | {
        "num_hidden_layers": 3,
        "ple_layer_ids": [1, 2],
        "ngram_size": 4,
        "ple_conv_kernel_size": 2,
        "eos_token_id": [EOS, 1],
    }
    | {"indexer_compress_ratio": 8, "norm_topk_prob": False, "hc_count": 2},
    "qwen4_exp": _COMMON
    | _EXPERTS
    | _NGRAMS
    | {"model_type": "qwen4_exp_text", "num_hidden_layers": 3, "full_attention_interval": 3, "ple_layer_ids": [2]}
    | {"output_gate_type": "sigmoid", "eos_token_id": EOS},
}


def tokens_with_eos(config, count, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(count) < 0.1, EOS, rng.integers(config["vocab_size"], size=count)).tolist()


@functools.cache
def oracle_of(name):
    return random_model(CONFIGS[name])


def tokens_with_clear_choices(config, model, length, margin=0.03):
    """At each of them the indexers' last group leads the next by several times what rounding does to a score."""
    module, gaps = sys.modules[type(model).__module__], [np.ones(length)]
    select, rng, tokens = (
        module.select_topk_indices,
        np.random.default_rng(1),
        np.array(tokens_with_eos(config, length)),
    )

    def noting(scores, budget):
        last, following = scores[0].topk(budget + 1).values.T[-2:]
        gaps.append(torch.where(following.isfinite(), 1 - following / last, 1).cpu().numpy())
        return select(scores, budget)

    with mock.patch.object(module, "select_topk_indices", noting):
        while True:
            oracle_logits(model, tokens)
            if not (close := np.min(gaps, axis=0) < margin).any():
                return tokens.tolist()
            tokens[close], gaps[1:] = rng.integers(config["vocab_size"], size=close.sum()), []


@functools.cache
def case_of(name, length):
    """Every expert is chosen, so that rounding cannot change that choice either."""
    config = CONFIGS[name] | ({"num_experts": 2} if "num_experts" in CONFIGS[name] else {})
    model = random_model(config)
    return Case.of(config, model, tokens_with_clear_choices(config, model, length))


def write_with_head(folder, config):
    """Saves a model with an MTP head, and returns both as transformers reads them from there."""
    config = config | {"mtp_num_hidden_layers": 1}
    model, hidden = random_model(config), config["hidden_size"]
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
    own = {
        name: array
        for name, array in arrays_of(random_model(config | one_layer, seed=1).model).items()
        if "embed_tokens" not in name
    }
    generator = torch.Generator().manual_seed(0)
    for part, width in ("embedding", hidden), ("hidden", config["hc_count"] * hidden):
        own[f"fc_{part}.weight"] = torch.randn(hidden, hidden, generator=generator) * hidden**-0.5
        own[f"pre_fc_norm_{part}.weight"] = 0.2 * torch.randn(width, generator=generator)
    model.save_pretrained(folder)
    own = {f"mtp.{name}": array.bfloat16().float() for name, array in own.items()}
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    return model, MtpModel.from_pretrained(model)


@torch.inference_mode()
def expected_drafts(model, head, tokens, drafts):
    """Logits after `tokens`, and after each draft. The head's input is the streams that enter the last mixer."""
    ids, streams, rows = torch.tensor([[*tokens, *drafts]]), [], []
    mixers = model.model.hyper_connection_mixer, head.layers[0].hyper_connection_mixer
    hooks = [mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])) for mixer in mixers]
    model(ids[:, : len(tokens) - 1], use_cache=False)
    hidden = streams.pop()
    for end in range(len(tokens), len(tokens) + len(drafts) + 1):
        mixed = head.forward_layer(0, hidden, torch.arange(1, end)[None], None, input_ids=ids[:, 1:end])
        hidden = torch.cat([hidden, streams.pop()[:, -1:]], dim=1)
        rows.append(model.lm_head(mixed[0, -1]).float().numpy())
    for hook in hooks:
        hook.remove()
    return np.stack(rows)
