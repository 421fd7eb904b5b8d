"""Whole models at their real sizes. Run with -s to see the errors."""

import functools
import gc

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble.models import describe
from support.accuracy import Case
from support.frameworks import BF16
from support.granite import real_layer
from support.kernels import check_rows
from support.models import GRANITE, SMOL, TINY, random_model, random_tokens, relative_error
from support.shapes import GRANITE_1B_A400M, LLAMA_3_2_1B, QWEN3_5_0_8B, QWEN3_5_35B_A3B

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
_A3B = QWEN3_5_35B_A3B.get("text_config", QWEN3_5_35B_A3B)
SHAPES = {
    "qwen3.5-0.8b": QWEN3_5_0_8B,
    "llama-3.2-1b": LLAMA_3_2_1B,
    "granite-1b-a400m": GRANITE_1B_A400M,
    "qwen3.5-35b-a3b-2-layers": {**_A3B, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


@functools.cache
def real(source):
    """The tokens are the float32 model's own answer to a question."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, experts_implementation="eager"
    ).cuda()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt").to("cuda")
    tokens = model.generate(**prompt, do_sample=False, min_new_tokens=100, max_new_tokens=100)[0].tolist()
    return Case.of(model.config.to_dict(), model, tokens)


@functools.cache
def full_size(name):
    return Case.random(SHAPES[name], 160, device="cuda")


@functools.cache
def in_nvfp4():
    model = random_model(QWEN3_5_0_8B, device="cuda")
    weights = {name: nybble.quantize(matrix, "nvfp4") for name, matrix in model.named_parameters() if matrix.ndim == 2}
    for name, weight in weights.items():
        model.get_parameter(name).copy_(nybble.dequantize(weight))
    case = Case.of(QWEN3_5_0_8B, model, random_tokens(QWEN3_5_0_8B, 160))
    case.arrays |= weights
    return case


def check(case, model):
    whole, stepped = model.context(len(case.tokens)), model.context(len(case.tokens))
    prefill = case.check(whole.prefill(case.tokens, all_logits=True))
    decode = case.check(np.stack([stepped.step(token) for token in case.tokens]))
    print(f"against float32: {prefill:.4f} whole, {decode:.4f} by token; transformers in bf16: {case.bf16_error:.4f}")


@pytest.mark.parametrize("source", [SMOL, GRANITE], ids=["smollm2", "granite"])
def test_real_weights(gpu, source):
    model = nybble.load(source, device="cuda")
    check(real(source), model)
    answer = model.generate(QUESTION, max_tokens=100).text
    assert "blue" in answer
    assert "light" in answer


@pytest.mark.parametrize("name", SHAPES)
def test_real_shapes(gpu, name):
    check(full_size(name), full_size(name).model())


def test_real_shapes_in_nvfp4(gpu):
    check(in_nvfp4(), in_nvfp4().model())


def test_a_real_layer_of_experts_on_its_real_inputs(gpu):
    layer = real_layer()
    x = torch.tensor(layer.x.astype(np.float32), device="cuda")
    x = x.bfloat16() if gpu.kernels.has_bf16 else x.half()
    router, gate_up, down = (
        nybble.Weight.from_dense(w.astype(BF16)).to(x) for w in (layer.router, layer.gate_up, layer.down)
    )
    for tokens in (1, len(x)):
        ids, weights = nybble.route(nybble.linear(x[:tokens], router, out_dtype="float32"), layer.ids.shape[1])
        np.testing.assert_array_equal(np.sort(ids.cpu()), np.sort(layer.ids[:tokens]))
        y = nybble.moe(x[:tokens], ids, weights, gate_up, down).float().cpu().numpy()
        print(f"{tokens} tokens, against float32: {relative_error(y, layer.y[:tokens]):.4f}")
        check_rows(y, layer.y[:tokens], 5e-3)


@pytest.mark.parametrize("name", ["qwen3.5-0.8b", "granite-1b-a400m"])
def test_bits_repeat(gpu, name):
    case = full_size(name)
    context = case.model().context(1200)

    def run():
        context.reset()
        context.prefill(case.tokens[:8])
        return context.decode(1100, temperature=1.0, top_k=20, top_p=0.95, seed=0), context.step(0).tobytes()

    assert run() == run()


def test_memory_is_the_weights_and_the_caches_and_comes_back(gpu):
    case, capacity = full_size("qwen3.5-0.8b"), 32768
    gc.collect()
    before = gpu.memory()[0]
    context = case.model().context(capacity)
    context.prefill(case.tokens)
    context.decode(8, temperature=1.0, top_k=20)
    weights = 2 * sum(np.prod(tensor.shape) for tensor in describe(case.config).tensors())
    caches = capacity * 12 * 2**10 + 18 * 2**20
    extra = before - gpu.memory()[0] - weights - caches
    print(f"beyond the weights and the caches: {extra / 1e6:.0f} MB")
    assert extra <= 256e6
    del context
    assert before - gpu.memory()[0] <= 8e6


def test_too_little_memory_is_one_clear_line(gpu):
    case = Case.random({**TINY["llama"], "max_position_embeddings": 2**29}, 4)
    model = case.model()
    with pytest.raises(MemoryError, match=r"too little GPU memory for a context of 536870912 tokens: .* GB free$"):
        model.context(2**29)
    case.check(model.context(4).prefill(case.tokens, all_logits=True))


@pytest.mark.parametrize("framework", ["torch", "cupy", "jax.numpy"])
def test_arrays_that_live_on_the_gpu(gpu, framework, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(framework)
    move = (lambda x: torch.tensor(x, device="cuda")) if framework == "torch" else module.asarray
    case = Case.random(TINY["qwen3_5-ratio3"], 8)
    # Transposed twice, so that torch and CuPy hold the matrices by columns.
    arrays = {name: move(x.numpy().T.copy()).T if x.ndim == 2 else move(x.numpy()) for name, x in case.arrays.items()}
    tokens = move(np.array(case.tokens, np.int32))
    logits = nybble.Model.from_arrays(case.config, arrays).context(8).prefill(tokens, all_logits=True)
    assert type(logits) is type(tokens)
    assert logits.__dlpack_device__() == tokens.__dlpack_device__()
    case.check(np.array(logits.tolist()))
