"""Mixtures of experts in each stored form, on the CPU, against transformers in float32."""

import gc
import weakref

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble.engine import speed
from nybble.loading.quantizing import quantizing
from nybble.loading.values import gathered
from nybble.models import describe
from support.checkpoints import stored_as, write_model
from support.errors import refused
from support.granite import ENGLISH
from support.models import GRANITE, MOE, arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.weights import QUANTIZED, random_weight

SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}
QWEN, TOKENS = MOE["qwen3_5_moe"] | SIZES, random_tokens({"vocab_size": 256}, 40)
FORMS = ["fused", "apart", "one by one"]
BLOCK = "model.layers.1.mlp"


def error_of(model, oracle):
    return relative_error(model.context().prefill(TOKENS, all_logits=True), oracle_logits(oracle, TOKENS))


def on_cpu(config, arrays, **options):
    return nybble.Model.from_arrays(config, arrays, device="cpu", **options)


@pytest.mark.parametrize(
    ("name", "form"), [*((name, form) for name in MOE for form in FORMS), ("granitemoe", "older granite")]
)
def test_stored_forms(tmp_path, name, form):
    oracle = random_model(MOE[name])
    arrays = {tensor: array.bfloat16().contiguous() for tensor, array in stored_as(form, arrays_of(oracle)).items()}
    assert error_of(on_cpu(MOE[name], arrays), oracle) < 1e-4
    assert error_of(nybble.load(write_model(tmp_path, MOE[name], arrays, shards=2), device="cpu"), oracle) < 1e-4


@pytest.mark.parametrize("name", MOE)
def test_what_transformers_saves(tmp_path, name):
    oracle = random_model(MOE[name])
    oracle.save_pretrained(tmp_path)
    assert error_of(nybble.load(tmp_path, device="cpu"), oracle) < 1e-4


def test_the_layout_of_released_qwen3_5(tmp_path):
    oracle = random_model(QWEN)
    arrays = {name.replace("model.", "model.language_model."): array for name, array in arrays_of(oracle).items()}
    arrays["mtp.layers.0.mlp.experts.0.gate_proj.weight"] = torch.ones(32, 64)
    config = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"], "text_config": QWEN}
    assert error_of(nybble.load(write_model(tmp_path, config, arrays), device="cpu"), oracle) < 1e-4


@pytest.mark.parametrize("form", ["fused", "apart"])
def test_any_stack_may_be_a_weight(form):
    oracle, formats = random_model(QWEN), ["nvfp4", "Q8_0", "bf16", "int4-g32", "fp8"]
    arrays = stored_as(form, arrays_of(oracle))
    for i, name in enumerate([name for name in arrays if ".experts." in name]):
        experts, *shape = arrays[name].shape
        weights, values = zip(*(random_weight(formats[i % 5], *shape, seed) for seed in range(experts)), strict=True)
        arrays[name].copy_(torch.tensor(np.stack(values)))
        arrays[name] = nybble.Weight.concat(weights, axis=-3)
    assert error_of(on_cpu(QWEN, arrays), oracle) < 1e-4


def test_experts_are_read_once_stacked_as_they_are_packed_and_let_go_of(monkeypatch):
    arrays, made, alive = stored_as("one by one", arrays_of(random_model(QWEN))), [], weakref.WeakSet()

    class Lazy(dict):
        def __getitem__(self, name):
            made.append(name)
            if ".experts." not in name:
                return arrays[name]
            assert len(alive) < QWEN["num_experts"]
            alive.add(weight := nybble.quantize(arrays[name].numpy(), "nvfp4"))
            return weight

    monkeypatch.setattr("nybble.weights.weight.unpack", lambda *_: pytest.fail("an expert was unpacked"))
    on_cpu(QWEN, Lazy(arrays))
    assert sorted(made) == sorted(arrays)
    assert not alive


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("one by one", {"experts.7.up_proj.weight": None}, r"experts.7.up_proj.weight is missing.*\[32, 64\]"),
        ("one by one", {"experts.19.up_proj.weight": torch.ones(32, 64)}, "experts.19.up_proj.weight, but .* no place"),
        ("one by one", {"experts.3.up_proj.weight": torch.ones(64, 32)}, r"experts.3.up_proj.weight has shape \[64"),
        ("one by one", {"experts.3.up_proj.weight": torch.ones(32, 64).half()}, "expert 3 is float16, but expert 0"),
        ("one by one", {"experts.3.up_proj.bias": torch.ones(32)}, "up_proj.bias, but the config has no place"),
        ("one by one", {"experts.gate_up_proj": torch.ones(19, 64, 64)}, "experts.gate_up_proj, but .* no place"),
        ("fused", {"experts.down_proj": torch.ones(19, 32, 64)}, r"needs \[19, 64, 32\]"),
        ("fused", {"experts.gate_up_proj": None}, "experts.gate_up_proj is missing"),
        ("fused", {"gate.e_score_correction_bias": torch.ones(19)}, "no place"),
    ],
)
def test_tensors_that_do_not_fit(form, change, message):
    arrays = stored_as(form, arrays_of(random_model(QWEN))) | {f"{BLOCK}.{name}": x for name, x in change.items()}
    with refused(message):
        on_cpu(QWEN, {name: array for name, array in arrays.items() if array is not None})


def test_a_router_of_nan_is_reported():
    arrays = arrays_of(random_model(QWEN))
    arrays[f"{BLOCK}.gate.weight"].fill_(torch.nan)
    with refused("NaN or infinite logits", RuntimeError):
        on_cpu(QWEN, arrays).generate(TOKENS, max_tokens=1)


@pytest.mark.parametrize(("format", "form"), [*((f, "fused") for f in QUANTIZED), ("nvfp4", "one by one")])
def test_quantize_rounds_the_experts_but_not_what_chooses_them(format, form):
    oracle = random_model(QWEN)
    arrays = stored_as(form, arrays_of(oracle))
    model = on_cpu(QWEN, arrays, quantize=format, keep="head")
    for name, array in arrays.items():
        if name.endswith(("_proj", "_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            for matrix in array if array.ndim == 3 else [array]:
                matrix.copy_(nybble.dequantize(nybble.quantize(matrix, format)))
    assert error_of(model, oracle) < 1e-4


def test_rounding_gathers_no_stack_ahead_of_its_turn():
    arrays, read = stored_as("one by one", arrays_of(random_model(QWEN))), []
    architecture = describe(QWEN, arrays)
    down = architecture.layers[1].mlp.down
    with quantizing(architecture, lambda t: read.append(t) or gathered(t, arrays, None), "int8", None, None) as rounded:
        assert (rounded(down).format, rounded(down).shape) == ("int8", (19, 64, 32))
    assert {tensor for tensor in read if len(tensor.shape) == 3} == {down}


@pytest.mark.parametrize("format", [None, "int4"])
def test_the_bytes_of_a_step_count_the_chosen_experts_alone(format):
    arrays = arrays_of(random_model(QWEN))
    read = {name: array for name, array in arrays.items() if "embed_tokens" not in name}
    expected = sum(2 * array.numel() for name, array in read.items() if ".experts." not in name)
    for name in [name for name in read if ".experts." in name]:
        chosen = read[name][: QWEN["num_experts_per_tok"]]
        expected += nybble.quantize(chosen, format).nbytes if format else 2 * chosen.numel()
        arrays[name] = nybble.quantize(read[name], format) if format else read[name]
    model = on_cpu(QWEN, arrays)
    assert speed.bytes_per_token(model._architecture, 0, model._low_bit_bytes) == expected


def test_real_granite():
    """The two models take turns in memory, since each holds 5.3 GB."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    tokens = tokenizer.encode(ENGLISH.read_text("utf-8"))[:128]
    expected = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32), tokens)
    gc.collect()
    model = nybble.load(GRANITE, device="cpu")
    context = model.context(128)
    logits = [*context.prefill(tokens[:120], all_logits=True), *map(context.step, tokens[120:])]
    errors = [relative_error(*rows) for rows in zip(logits, expected, strict=True)]

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    assert model.tokenize(chat) == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = model.generate(chat, max_tokens=40)
    print(f"error {relative_error(logits, expected):.1e}, at worst {max(errors):.1e}; reply {reply.text!r}")
    assert max(errors) < 1e-3
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"
