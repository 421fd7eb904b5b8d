"""Low-bit weights in the CPU backend, against transformers holding their values."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import nybble
from nybble import frameworks
from nybble.engine import speed
from nybble.engine.eager import CpuBackend
from nybble.loading.quantizing import quantizing
from nybble.models import describe
from support.errors import refused
from support.exports import stored_bytes
from support.models import TINY, arrays_of, oracle_logits, random_model, random_tokens, relative_error
from support.weights import QUANTIZED, random_weight

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "full_attention_interval": 2}
HYBRID = TINY["qwen3_5-ratio3"] | SIZES
UNTIED = HYBRID | {"tie_word_embeddings": False}
TOKENS = random_tokens(HYBRID, 12)
EMBEDDING, DOWN = "model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"


def error_of(model, oracle):
    return relative_error(model.context().prefill(TOKENS, all_logits=True), oracle_logits(oracle, TOKENS))


def on_cpu(config, arrays, **options):
    return nybble.Model.from_arrays(config, arrays, device="cpu", **options)


def round_in_place(oracle, format, chosen):
    for name, array in arrays_of(oracle).items():
        if chosen(name):
            array.copy_(nybble.dequantize(nybble.quantize(array, format)))


def in_body(name):
    return name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight"))


@pytest.mark.parametrize("config", [HYBRID, UNTIED], ids=["tied", "untied"])
def test_any_matrix_may_be_a_weight(config):
    oracle = random_model(config)
    arrays, formats = arrays_of(oracle), ["nvfp4", "bf16", "Q8_0", "gptq-act-order-g32", "fp8", "int4-g32", "fp32"]
    for i, (name, array) in enumerate(item for item in arrays_of(oracle).items() if item[1].ndim == 2):
        format = formats[i % len(formats)]
        weight, values = random_weight("mxfp4" if len(array) % 8 and "gptq" in format else format, *array.shape, i)
        array.copy_(torch.tensor(values))
        arrays[name] = weight.to(array) if i % 2 else weight
    assert error_of(on_cpu(config, arrays), oracle) < 1e-4


@pytest.mark.parametrize(
    ("name", "shape", "kind", "message"),
    [
        (DOWN, (64, 64), ValueError, r"down_proj.weight has shape \[64, 64\], but the config needs \[64, 96\]"),
        ("model.norm.weight", (1, 64), ValueError, r"norm.weight has shape \[1, 64\]"),
        ("model.layers.0.linear_attn.conv1d.weight", (480, 1, 4), TypeError, "only matrices can be quantized"),
    ],
)
def test_a_weight_that_does_not_fit(name, shape, kind, message):
    arrays = arrays_of(random_model(HYBRID)) | {name: nybble.quantize(np.ones(shape, np.float32), "fp8")}
    with refused(message, kind):
        on_cpu(HYBRID, arrays)


def test_a_lazy_mapping_is_read_once_and_let_go_of():
    arrays, made, alive = arrays_of(random_model(UNTIED)), [], weakref.WeakSet()

    class Lazy(dict):
        def __getitem__(self, name):
            made.append(name)
            if arrays[name].ndim != 2:
                return arrays[name]
            assert len(alive) <= 1
            alive.add(weight := nybble.quantize(arrays[name].numpy(), "int8"))
            return weight

    on_cpu(UNTIED, Lazy(arrays))
    assert sorted(made) == sorted(arrays)
    assert not alive


def test_tiled_value_heads():
    """The order of 6 value heads that share 2 key heads, as a GGUF file has it."""
    oracle, architecture = random_model(HYBRID), describe(HYBRID)
    arrays, first = {name: array.numpy() for name, array in arrays_of(oracle).items()}, architecture.layers[0]
    mixer, heads = first.mixer, np.array([0, 3, 1, 4, 2, 5])
    values = (heads[:, None] * 64 + np.arange(64)).ravel()
    channels = np.r_[:96, 96 + values]
    moved = {mixer.qkvz[0]: channels, mixer.conv: channels, mixer.qkvz[1]: values, mixer.output: np.s_[:, values]}
    for tensor, index in (moved | dict.fromkeys([*mixer.ba, mixer.a_log, mixer.dt_bias], heads)).items():
        arrays[tensor.name] = arrays[tensor.name][index]
    for tiled in (False, True):
        layers = (replace(first, mixer=replace(mixer, tiled=tiled)), *architecture.layers[1:])
        changed = replace(architecture, layers=layers)
        error = error_of(nybble.Model(CpuBackend(changed, arrays, lambda: None, None)), oracle)
        assert error < 1e-4 if tiled else error > 0.1


@pytest.mark.parametrize("format", QUANTIZED)
def test_quantize_rounds_the_body_and_a_tied_head(format):
    oracle = random_model(HYBRID)
    model = on_cpu(HYBRID, arrays_of(oracle), quantize=format)
    assert error_of(model, oracle) > 1e-3
    round_in_place(oracle, format, lambda name: in_body(name) or name == EMBEDDING)
    assert error_of(model, oracle) < 1e-4


@pytest.mark.parametrize("keep", [None, "body", "head"])
@pytest.mark.parametrize(("config", "head"), [(HYBRID, EMBEDDING), (UNTIED, "lm_head.weight")], ids=["tied", "untied"])
def test_keep(config, head, keep):
    oracle = random_model(config)
    model = on_cpu(config, arrays_of(oracle), quantize="nvfp4", keep=keep)
    round_in_place(oracle, "nvfp4", lambda name: keep != "body" if in_body(name) else name == head and keep != "head")
    assert error_of(model, oracle) < 1e-4


@pytest.mark.parametrize("format", QUANTIZED)
def test_a_gpu_rounds_to_the_bytes_that_the_cpu_does(any_gpu, format):
    matrices = {name: array.numpy() for name, array in arrays_of(random_model(HYBRID)).items()}
    architecture = describe(HYBRID)
    with quantizing(architecture, lambda tensor: matrices[tensor.name], format, None, any_gpu.index) as read:
        head = read(architecture.head)
    assert frameworks.cuda_device(nybble.dequantize(head)) == any_gpu.index
    assert stored_bytes(head) == stored_bytes(nybble.quantize(matrices[EMBEDDING], format))


def test_a_k_that_the_format_cannot_hold():
    config = HYBRID | {"intermediate_size": 88}
    oracle = random_model(config)
    with pytest.warns(UserWarning, match=f"2 of 14 matrices stay .*{DOWN} has 88") as caught:
        model = on_cpu(config, arrays_of(oracle), quantize="mxfp4", keep=None)
    assert caught[0].filename == __file__
    round_in_place(oracle, "mxfp4", lambda name: (in_body(name) and "down" not in name) or name == EMBEDDING)
    assert error_of(model, oracle) < 1e-4
    with refused("mxfp4 needs K to be a multiple of 32, but no matrix has that"):
        on_cpu(TINY["llama"], arrays_of(random_model(TINY["llama"])), quantize="mxfp4")


def test_nothing_is_rounded_twice():
    oracle = random_model(HYBRID)
    arrays = {name: nybble.quantize(x, "int4") if in_body(name) else x for name, x in arrays_of(oracle).items()}
    with refused("is int4 already.*keep to 'body'"):
        on_cpu(HYBRID, arrays, quantize="fp8")
    models = [on_cpu(HYBRID, arrays, quantize="int4", keep=keep) for keep in (None, "body")]
    round_in_place(oracle, "int4", lambda name: in_body(name) or name == EMBEDDING)
    assert max(error_of(model, oracle) for model in models) < 1e-4


def test_a_matrix_that_cannot_be_rounded_is_named():
    arrays = arrays_of(random_model(HYBRID))
    arrays[DOWN][3, 3] = torch.nan
    with refused(f"tensor {DOWN}: matrix holds NaN"):
        on_cpu(HYBRID, arrays, quantize="nvfp4")


def test_the_bytes_of_a_step_count_low_bit_matrices_as_they_are_held():
    arrays = arrays_of(random_model(UNTIED))
    model = on_cpu(UNTIED, arrays, quantize="int4", keep="body")
    others = sum(2 * array.numel() for name, array in arrays.items() if name not in (EMBEDDING, "lm_head.weight"))
    cached = 10 * 2 * (2 * 64) * 2  # tokens, keys and values, the one attention layer's heads, bytes
    expected = others + nybble.quantize(arrays["lm_head.weight"], "int4").nbytes + cached
    assert speed.bytes_per_token(model._architecture, 10, model._low_bit_bytes) == expected
