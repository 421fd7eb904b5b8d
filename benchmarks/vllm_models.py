"""The benchmarks' models as vLLM wants them. With dummy weights it reads only a config, which names any quantization.

tests/support/shapes.py leaves out what nybble has a default for, and these add it.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.support import shapes

ENVIRONMENT = {  # each saves minutes of compiling
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}

_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
_KEPT = ("visual.*", "in_proj_a$", "in_proj_b$", "conv1d$", "mlp.gate$", "shared_expert_gate$")
_NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "ignore": [f"re:.*{name}" for name in _KEPT],
    "config_groups": {"group_0": {"targets": ["Linear", "re:.*lm_head"], "weights": _FP4 | {"dynamic": False}}},
}
_MXFP4_EXPERTS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def _config(architecture: str, sizes: dict[str, Any], **others: Any) -> dict[str, Any]:
    return {"architectures": [architecture], "dtype": "bfloat16", "tie_word_embeddings": False} | sizes | others


def _qwen(family: str, sizes: dict[str, Any], **others: Any) -> dict[str, Any]:
    """As it is published: within a multimodal model, with three axes of positions and a float32 state."""
    rope = sizes["rope_parameters"] | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    text = sizes | {
        "rope_parameters": rope,
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
        "dtype": "bfloat16",
    }
    outer = {"model_type": sizes["model_type"].removesuffix("_text"), "text_config": text}
    vision = {"out_hidden_size": sizes["hidden_size"], "deepstack_visual_indexes": []}
    tied = sizes["tie_word_embeddings"]
    return _config(f"{family}ForConditionalGeneration", outer, vision_config=vision, tie_word_embeddings=tied, **others)


CONFIGS = {
    "Qwen3.5-0.8B": _qwen("Qwen3_5", shapes.QWEN3_5_0_8B),
    "Llama-3.2-1B": _config("LlamaForCausalLM", shapes.LLAMA_3_2_1B),
    "Qwen3.5-9B": _qwen("Qwen3_5", shapes.QWEN3_5_9B, quantization_config=_NVFP4),
    "Qwen3.5-35B-A3B": _qwen("Qwen3_5Moe", shapes.QWEN3_5_35B_A3B, quantization_config=_NVFP4),
    "gpt-oss-20b": _config(
        "GptOssForCausalLM",
        shapes.GPT_OSS_20B,
        head_dim=64,
        num_experts_per_tok=4,
        experts_per_token=4,
        sliding_window=128,
        swiglu_limit=7.0,
        attention_bias=True,
        max_position_embeddings=131072,
        quantization_config=_MXFP4_EXPERTS,
    ),
    "MiniMax-M2": _config(
        "MiniMaxM2ForCausalLM",
        shapes.MINIMAX_M2,
        head_dim=128,
        num_experts_per_tok=8,
        scoring_func="sigmoid",
        use_routing_bias=True,
        use_qk_norm=True,
        max_position_embeddings=196608,
        rope_theta=5e6,
        quantization_config=_FP8 | {"modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"]},
    ),
    "DeepSeek-V3": _config(
        "DeepseekV3ForCausalLM",
        shapes.DEEPSEEK_V3,
        n_shared_experts=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        norm_topk_prob=True,
        moe_layer_freq=1,
        rope_scaling=shapes.DEEPSEEK_V3["rope_scaling"] | {"beta_fast": 32.0, "beta_slow": 1.0},
        quantization_config=_FP8,
    ),
}


@contextmanager
def folder(name: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as path:
        Path(path, "config.json").write_text(json.dumps(CONFIGS[name]))
        yield path
