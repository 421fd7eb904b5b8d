import pytest
import torch
import transformers

import nybble
from support.checkpoints import write_tokenizer
from support.errors import refused
from support.models import SMOL, TINY, arrays_of, random_model

CONFIG = TINY["llama"] | {"max_position_embeddings": 32}


@pytest.fixture(scope="module")
def arrays():
    return arrays_of(random_model(CONFIG))


@pytest.fixture(scope="module")
def model(arrays, tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return nybble.Model.from_arrays(CONFIG, arrays, device="cpu", tokenizer=folder)


def test_a_real_answer_is_that_of_transformers():
    model, chat = nybble.load(SMOL, device="cpu"), [{"role": "user", "content": "What is the capital of France?"}]
    prompt = model.tokenize(chat)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, len(prompt) :].tolist()
    reply = model.generate(chat, max_tokens=40)
    assert reply == nybble.Reply(model.detokenize(expected[:-1]), expected, "stop")
    assert "Paris" in reply.text


def test_generate_samples_as_a_context_does(model):
    options = {"temperature": 2.0, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.4, "seed": 3}
    context = model.context()
    context.prefill(model.tokenize("Hi"))
    reply = model.generate("Hi", max_tokens=25, **options)
    assert reply.tokens == context.decode(25, **options)
    assert reply.text == model.detokenize(reply.tokens)


def test_the_last_position_bounds_everything(model):
    reply = model.generate([1] * 29, max_tokens=10**18)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")
    with refused("prompt has 32 tokens"):
        model.generate([1] * 32)
    with refused("capacity is 33.*1 to 32"):
        model.context(33)
    with refused("capacity is 32"):
        model.context().prefill([1] * 33)


def test_without_a_tokenizer(model, arrays):
    bare = nybble.Model.from_arrays(CONFIG, arrays, device="cpu")
    expected = model.generate([1, 2], max_tokens=4).tokens
    assert bare.generate(torch.tensor([1, 2]), max_tokens=4) == nybble.Reply("", expected, "length")
    for call in (lambda: bare.generate("Hi"), lambda: bare.generate([1], stop="."), lambda: bare.detokenize([1])):
        with refused("needs a tokenizer"):
            call()


@pytest.mark.parametrize(
    ("prompt", "options", "kind", "message"),
    [
        ("", {}, ValueError, "prompt is empty"),
        ([], {}, ValueError, "prompt is empty"),
        ([263], {}, ValueError, r"prompt\[0\] is 263"),
        (["a", "b"], {}, TypeError, r"prompt\[0\] is 'a'"),
        ("Hi", {"max_tokens": 0}, ValueError, "max_tokens is 0"),
        ("Hi", {"top_p": 2}, ValueError, "top_p is 2"),
        ("Hi", {"stop": ""}, ValueError, "stop has an empty string"),
        ("Hi", {"stop": [2]}, TypeError, r"stop is \[2\]"),
        ("Hi", {"template_options": {"tools": []}}, ValueError, "template_options"),
        ("Hi", {"template_options": "tools"}, TypeError, "template_options"),
    ],
)
def test_stream_refuses_bad_arguments_before_it_is_read(model, prompt, options, kind, message):
    with refused(message, kind):
        model.stream(prompt, **options)
