"""What tests/models/test_families.py leaves of DeepSeek-V4 and GLM-5.3-Flash."""

import functools
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
from nybble.engine.limits import check_gpu_limits
from nybble.engine.memory import parameters
from nybble.engine.speed import bytes_per_token
from nybble.models import describe
from support import shapes
from support.accuracy import Case, tokens_with_clear_choices
from support.checkpoints import write_model
from support.engine import emulated
from support.errors import refused
from support.families import FAMILIES
from support.models import arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.quantizing import quantized
from support.replies import check_in_a_batch, check_reply, load

V4, GLM = FAMILIES["deepseek_v4"], FAMILIES["glm5_next"]
both = pytest.mark.parametrize("config", [V4, GLM], ids=["deepseek_v4", "glm5_next"])
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def saved(folder, config):
    random_model(config).save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def as_deepseek_stores(arrays):
    renames = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}
    for pattern, replacement in renames.items():
        arrays = {re.sub(pattern, replacement, name): array for name, array in arrays.items()}
    return arrays


def in_blocks(matrix):
    """E4M3 codes, a power of two for each 128 x 128, and the values that they stand for."""
    scales = 2.0 ** torch.randint(-9, -6, [-(-size // 128) for size in matrix.shape])
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(matrix), : matrix.shape[1]]
    codes = (matrix / each).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * each


def errors(model, oracle, length=140):
    tokens = random_tokens(oracle.config.to_dict(), length)
    return list(map(relative_error, model.context().prefill(tokens, all_logits=True), oracle_logits(oracle, tokens)))


def test_deepseek_v4_as_it_is_published(tmp_path):
    """FP4 experts and FP8 projections with E8M0 scales. transformers reads their values under the same names."""
    torch.manual_seed(0)
    config = V4 | {"hidden_size": 160, "intermediate_size": 32, "moe_intermediate_size": 32, "expert_dtype": "fp4"}
    values = as_deepseek_stores(saved(tmp_path / "saved", config))
    packed = values | {"mtp.0.e_proj.weight": torch.ones(2, 2)}
    for name, matrix in values.items():
        if ".experts." in name:
            codes, scales = torch.randint(16, matrix.shape), 2.0 ** torch.randint(-6, -4, matrix[:, ::32].shape)
            packed[name] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.int8)
            values[name] = _E2M1[codes] * scales.repeat_interleave(32, 1)
        elif re.search(r"(attn\.wkv|w[qo]_[ab]|w\d)\.weight", name):
            packed[name], scales, values[name] = in_blocks(matrix)
        else:
            continue
        packed[name.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
    oracle, report = transformers.AutoModelForCausalLM.from_pretrained(
        write_model(tmp_path / "values", config, values), output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    write_model(tmp_path / "packed", config | {"quantization_config": _FP8 | {"scale_fmt": "ue8m0"}}, packed)
    assert max(errors(nybble.load(tmp_path / "packed", device="cpu"), oracle)) < 1e-4
    with refused(r"layers\.2\..* no place"):
        nybble.Model.from_arrays(config | {"num_hidden_layers": 2}, values, device="cpu")


def test_glm5_next_in_fp8_and_with_its_mtp_layer(tmp_path):
    torch.manual_seed(0)
    values = saved(tmp_path / "saved", GLM)
    packed = values | {"model.language_model.layers.2.eh_proj.weight": torch.ones(2, 2)}
    for name in [name for name in values if re.search(r"language_model.*(proj|mqa|wq_b|wk)\.weight", name)]:
        packed[name], packed[f"{name}_scale_inv"], values[name] = in_blocks(values[name])
    whole = transformers.AutoConfig.from_pretrained(tmp_path / "saved").to_dict()
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(write_model(tmp_path / "values", whole, values))
    whole |= {"text_config": GLM | {"num_nextn_predict_layers": 1}, "quantization_config": _FP8}
    assert max(errors(nybble.load(write_model(tmp_path / "packed", whole, packed), device="cpu"), oracle)) < 1e-4


@pytest.mark.parametrize(("section", "outside"), [({}, None), ({"gate_lower_bound": None}, -2.0)])
def test_a_null_bound_of_a_safe_gate_is_the_usual_one(section, outside):
    sizes = {key: value for key, value in GLM["linear_attn_config"].items() if key != "gate_lower_bound"}
    config = GLM | {"linear_attn_config": sizes | section, "linear_lower_bound": outside}
    assert max(errors(*load(config), 12)) < 1e-4


@both
def test_requests_that_share_half_of_a_group(config):
    """A group of 128 tokens spans two pages, of which the prefix cache shares the first."""
    (model, oracle), first = load(config, prefix_cache=True), random_tokens(config, 190)
    cached, options = [], {"max_tokens": 2, "logprobs": 3}
    for prompt in [first, first[:70] + first[:60], first[:70] + first[9:69], first]:
        check_reply(oracle, prompt, options, reply := model.generate(prompt, **options))
        cached.append(reply.cached_tokens)
    assert cached == [0, 0, 64, 128]


@functools.cache
def case_of(name, length):
    config = FAMILIES[name] | ({"compress_rate_hca": 8} if length < 128 else {})
    oracle = random_model(config)
    return Case.of(config, oracle, tokens_with_clear_choices(config, oracle, length), separated=True)


@pytest.mark.parametrize("name", ["deepseek_v4", "glm5_next"])
def test_from_graphs(device, name):
    """Past the window and the indexer's budget. A group ends among the single steps."""
    case = case_of(name, 25 if emulated(device) else 130)
    context, first = case.model().context(), len(case.tokens) - 3
    rows = [*context.prefill(case.tokens[:first], all_logits=True), *map(context.step, case.tokens[first:])]
    case.check(np.stack(rows))


@pytest.mark.parametrize("name", ["deepseek_v4", "glm5_next"])
def test_a_batch_on_both_sides_of_the_budget(device, name):
    lengths = [3, 23, 24] if emulated(device) else [1, 3, 24, 63, 64, 100, 127, 129]
    check_in_a_batch(case_of(name, lengths[-1] + 1), lengths)


@both
def test_a_batch_with_prefix_hits_on_a_gpu(gpu, config):
    """Every expert and every key is chosen, so that rounding cannot change the choice."""
    config = config | {"n_routed_experts": 2, "index_topk": 256}
    model, oracle = load(config, "cuda", prefix_cache=True)
    first, options = random_tokens(config, 150), {"max_tokens": 12, "logprobs": 3}
    prompts = [first[:3], first[:125], first, first[:70] + first[:60]]
    for prompt, reply in zip(prompts, model.generate_batch(prompts, **options), strict=True):
        check_reply(oracle, prompt, options, reply, "cuda")
    for _ in range(2):
        check_reply(oracle, first[:122], options, reply := model.generate(first[:122], **options), "cuda")
    assert reply.cached_tokens == 64


@both
def test_nybble_quantize(tmp_path, config):
    """Every expert and every key is chosen, so that rounding cannot change the choice."""
    saved(tmp_path / "source", config := config | {"n_routed_experts": 2, "index_topk": 12})
    folder = quantized(tmp_path / "source", tmp_path / "out", "int8", "--calibration", "self", "--tokens", 300)
    model = nybble.load(folder, device="cpu")
    assert 1e-4 < np.median(errors(model, random_model(config), 12)) < 0.05
    with pytest.raises(ValueError, match="with nybble"):
        type(random_model(config)).from_pretrained(folder)


def test_nybble_quantize_under_deepseeks_own_names(tmp_path):
    config = V4 | {"n_routed_experts": 2, "index_topk": 12}
    source = write_model(tmp_path / "source", config, as_deepseek_stores(saved(tmp_path / "saved", config)))
    model = nybble.load(folder := quantized(source, tmp_path / "out", "int8"), device="cpu")
    assert 1e-4 < np.median(errors(model, random_model(config), 12)) < 0.05
    assert "head.weight" not in nybble.open_checkpoint(folder)  # beside its packed form


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "deepseek_v41", "text_config": V4}, "DeepSeek-V4.1"),
        (V4 | {"architectures": ["DeepseekV41ForCausalLM"]}, "DeepSeek-V4.1"),
        (V4 | {"compress_ratios": [0, 2, 1]}, "compress_ratios has 2"),
        (V4 | {"compress_ratios": [0, 4]}, "compress_ratios .* 3 entries"),
        (V4 | {"compress_rate_hca": 96}, "is 96, but must divide 64"),
        (V4 | {"scoring_func": "softmax"}, "scoring_func"),
        (V4 | {"num_key_value_heads": 2}, "num_key_value_heads"),
        (V4 | {"qk_rope_head_dim": 4}, "qk_rope_head_dim"),
        (V4 | {"mlp_bias": True}, "mlp_bias"),
        (V4 | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "type is 'dynamic'"),
        (GLM | {"indexer_types": ["full", "shared"]}, "indexer_types has 'shared'"),
        (GLM | {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        (GLM | {"index_kpool": 3}, "index_kpool is 3"),
        (GLM | {"qk_rope_head_dim": 8}, "qk_rope_head_dim"),
        (GLM | {"attention_bias": True}, "attention_bias"),
    ],
    ids=range(15),
)
def test_refusals(config, message):
    with refused(message):
        describe(config)


def test_a_table_of_experts_that_do_not_exist_is_refused():
    arrays, name = arrays_of(random_model(V4)), "model.layers.0.mlp.gate.tid2eid"
    with refused("tid2eid runs from 1 to 5, but there are 5 experts"):
        nybble.Model.from_arrays(V4, arrays | {name: arrays[name] + 1}, device="cpu")


@pytest.mark.parametrize(
    ("config", "billions", "values"),
    [
        (shapes.DEEPSEEK_V4_FLASH, 284, 512 * (43 * 128 + 21 * 512 + 20 * 64) + 21 * 2048 * 128),
        (shapes.GLM_5_3_FLASH, 313, 11 * 2048 * (512 + 128)),
    ],
)
def test_published_sizes(config, billions, values):
    """Without the MTP layers and the vision tower. A step after 8,192 tokens reads so many `values` of the caches."""
    check_gpu_limits(architecture := describe(config))
    assert round(parameters(architecture) / 1e9) == billions
    assert bytes_per_token(architecture, 8192) - bytes_per_token(architecture, 0) == 2 * values


@pytest.mark.parametrize(
    "config",
    [
        shapes.DEEPSEEK_V4_FLASH | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1},
        shapes.GLM_5_3_FLASH
        | {"num_hidden_layers": 2, **{key: GLM[key] for key in ("layer_types", "mlp_layer_types")}},
    ],
    ids=["deepseek_v4", "glm5_next"],
)
def test_a_layer_of_each_kind_at_its_published_width(any_gpu, config):
    """Past the indexer's budget. Every expert is chosen, so that rounding cannot change the choice."""
    config = config | {"vocab_size": 2048, "pad_token_id": 0, "n_routed_experts": config["num_experts_per_tok"]}
    case = Case.random(config, 2400, device="cuda")
    context = case.model().context(2400)
    case.check(
        np.stack([*context.prefill(case.tokens[:2390], all_logits=True), *map(context.step, case.tokens[2390:])])
    )
