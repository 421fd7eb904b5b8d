"""The keys of a quantization_config that nybble applies, or knows to leave the stored weights' meaning alone.

Any other may stand for a step at run time, as GPTQModel's `rotation` does, so it is refused unless it is switched off.
The lists follow the sources of GPTQModel 7.7, AutoAWQ 0.2, auto-round 0.16, ModelOpt 0.49, compressed-tensors 0.21 and
transformers 5.27, and keep the keys of their earlier releases.
"""

from collections.abc import Mapping
from typing import Any

from nybble._checks import show

_APPLIED = """
    quant_method bits w_bit wbits group_size q_group_size sym zero_point version format checkpoint_format backend
    is_marlin_format packing_format dynamic extra_config weight_block_size weight_scale_semantics config_groups ignore
    quantization_status sparsity_config moe_sparsity_config transform_config quant_algo
"""
_SHOWN_BY_THE_TENSORS = """
    method desc_act lm_head pack_dtype data_type scale_dtype super_bits super_group_size fmt scale_fmt expert_dtype
    weight_scale_method modules_to_not_convert modules_to_convert ignored_layers exclude_modules quantized_layers
    quantization modules_in_block_to_quantize block_name_to_quantize to_quant_block_names quant_block_list regex_config
    supported_types in_blocks weight_per_tensor
"""
_ROUNDING_OF_ACTIVATIONS_AND_CACHES = """
    activation activation_scheme act_per_tensor act_bits act_data_type act_group_size act_sym act_dynamic
    attention_input_activations static_attention_dtype static_attention_granularity static_kv_dtype
    static_kv_granularity kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version
    kv_cache_deployment_supported
"""
_CALIBRATION = """
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse gptaq foem hessian fallback
    failsafe smoother smooth preprocessors v2 v2_alpha dataset tokenizer batch_size pad_token_id model_seqlen
    cache_block_outputs module_name_preceding_first_block amp iters lr minmax_lr nsamples seqlen low_gpu_mem_usage
    gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input train_bs
    model_free disable_opt_rtn enable_alg_ext enable_full_range use_quant_input n_samples low_cpu_mem_usage
"""
_CHOICE_OF_KERNELS = """
    use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len modules_to_fuse
    run_compressed dequantize use_optimized_inference
"""
_ORIGIN = "meta producer provider autoround_version model_name_or_path model_file_base_name global_compression_ratio"

SETTINGS = frozenset(
    " ".join(
        (
            _APPLIED,
            _SHOWN_BY_THE_TENSORS,
            _ROUNDING_OF_ACTIVATIONS_AND_CACHES,
            _CALIBRATION,
            _CHOICE_OF_KERNELS,
            _ORIGIN,
        )
    ).split()
)
# Those of one of compressed-tensors' config_groups, and of its weights.
GROUP = frozenset(("targets", "format", "weights", "input_activations", "output_activations"))
WEIGHTS = frozenset(
    (
        *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder", "dynamic"),
        *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
    )
)


def refuse_unknown(settings: Mapping[str, Any], known: frozenset[str], place: object) -> None:
    for key, value in settings.items():
        if value and key not in known:
            raise ValueError(
                f"the quantization settings of {place} have {show(key)} set to {show(value)}, "
                "which may change the result and which nybble does not apply"
            )
