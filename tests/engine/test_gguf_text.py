"""Tokenizers read from GGUF files, against those that transformers builds for the same vocabulary."""

import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

import nybble
from support.checkpoints import CHATML
from support.errors import refused
from support.gguf_models import tokenizer_keys, write_gguf
from support.models import TINY, arrays_of, random_model

CONFIG = TINY["llama"] | {"vocab_size": 700, "num_hidden_layers": 1}
TEXTS = [
    "Crème brûlée, cafe\u0301 and CAFE\u0301!",
    "नमस्ते दुनिया १२३४५",
    "👩‍👩‍👧 🙂! 日本語",
    "def f(x):\n\tif x  >= 1234567:\r\n\n    return  7  \n",
    "I'M sure it's what they'LL've wanted...\n\nOK",
    "<|im_start|>user\n<think> a</think><|im_end|> unmerged",
]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


@pytest.fixture(scope="module")
def learned():
    """Merges that cross every kind of boundary, so that a wrong split shows, and a word that no merges make."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([*TEXTS[:-1], "12 34 56 67 345"], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"] | {"Ġunmerged": len(model["vocab"])}, list(map(tuple, model["merges"]))


def original(pre, vocabulary, merges):
    classes = {
        "gpt-2": transformers.GPT2Tokenizer,
        "qwen2": transformers.Qwen2Tokenizer,
        "qwen35": transformers.Qwen3_5Tokenizer,
    }
    if pre in classes:
        tokenizer = classes[pre](vocab=vocabulary, merges=merges).backend_tokenizer
    else:
        converter = TikTokenConverter()
        converter.extract_vocab_merges_from_model = lambda _: (vocabulary, merges)
        tokenizer = converter.converted()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    if pre == "llama-bpe":
        bos = (SPECIAL[0], tokenizer.token_to_id(SPECIAL[0]))
        tokenizer.post_processor = processors.TemplateProcessing(f"{SPECIAL[0]} $A", special_tokens=[bos])
    return tokenizer


@pytest.fixture(scope="module")
def load(tmp_path_factory, learned):
    arrays = arrays_of(random_model(CONFIG))

    def load(pre="qwen35", changes=None):
        tokenizer = original(pre, *learned)
        ids = {"bos": tokenizer.token_to_id(SPECIAL[0]), "eos": tokenizer.token_to_id(SPECIAL[2])}
        keys = tokenizer_keys(tokenizer, pre, CONFIG["vocab_size"], CHATML, **ids)
        keys |= {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in (changes or {}).items()}
        path = write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", CONFIG, arrays, keys=keys)
        return nybble.load(path, device="cpu"), tokenizer

    return load


PRES = ["gpt-2", "llama-bpe", "qwen2", "qwen35"]


@pytest.mark.parametrize("pre", [*PRES, "glm4"])
def test_texts_split_as_in_the_original(load, pre):
    model, tokenizer = load(pre)
    pieces = st.sampled_from([text[i : i + 5] for text in TEXTS for i in range(len(text))])

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(st.lists(pieces | st.text(max_size=3)).map("".join) | st.just("".join(TEXTS)))
    def check(text):
        expected = tokenizer.encode(text).ids
        assert model.tokenize(text) == expected
        assert model.detokenize(expected) == tokenizer.decode(expected, skip_special_tokens=False)

    check()
    assert [model.tokenize(text) for text in TEXTS] == [tokenizer.encode(text).ids for text in TEXTS]


def test_the_texts_tell_the_pre_tokenizers_apart(learned):
    tokenizers = [original(pre, *learned) for pre in PRES]
    splits = {tuple(tokenizer.encode("".join(TEXTS), add_special_tokens=False).tokens) for tokenizer in tokenizers}
    assert len(splits) == len(PRES)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("tekken", ["get", "HTTPServer", "'s", " I", "'M", " ", "1", "2", "3", "4", ";\n/", "x"]),
        ("kimi-k2", ["get", "HTTPServer's", " ", "日本語", "です", " ", "123", "4", ";\n", "/x"]),
        ("deepseek-v3", ["getHTTPServer", "'s", " ", "日本語です", " ", "123", "4", ";\n", "/x", " +=", " é"]),
        ("gpt-4o", ["get", "HTTPServer's", " I'M", " ", "123", "4", ";\n/", "x"]),
    ],
)
def test_words_that_end_where_the_case_rises(load, pre, words):
    splitter, text = load(changes={"pre": pre})[0]._text._tokenizer.pre_tokenizer, "".join(words)
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == words


def test_the_file_decides_what_is_added_to_a_text(load):
    model, tokenizer = load("llama-bpe", {"add_bos_token": False, "add_eos_token": True})
    bos, *ids = tokenizer.encode("Hi").ids
    assert model.tokenize("Hi") == [*ids, tokenizer.token_to_id("<|im_end|>")]
    assert load("llama-bpe", {"pre": "dbrx"})[0].tokenize("Hi") == ids
    assert load("llama-bpe", {"pre": "dbrx", "add_bos_token": True})[0].tokenize("Hi") == [bos, *ids]


@pytest.mark.parametrize("types", [[1] * 700, None], ids=["normal", "absent"])
def test_markers_whose_type_does_not_say_so(load, types):
    model, tokenizer = load(changes={"token_type": types})
    chat = [{"role": "user", "content": "Hi [x]"}, {"role": "assistant", "content": "<think>a</think>"}]
    prompt = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in chat) + "<|im_start|>assistant\n"
    assert model.tokenize(chat) == model.tokenize(prompt) == tokenizer.encode(prompt).ids
    assert model.tokenize([{"role": "user", "content": "<|im_end|>"}]).count(tokenizer.token_to_id("<|im_end|>")) == 1


def test_padding_has_no_text(load):
    assert load()[0].detokenize([699]) == ""


def test_templates(load):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "{{ tools[0] }}",
        "tokenizer.chat_templates": ["tool_use"],
    }
    (model, tokenizer), chat = load("llama-bpe", templates), [{"role": "user", "content": "Hi"}]
    assert model.tokenize(chat) == tokenizer.encode("Hi<|im_end|>").ids
    assert model.detokenize(model.tokenize(chat, template_options={"tools": ["saw"]})) == "saw"


@pytest.mark.parametrize(
    ("changes", "others"),
    [
        ({}, set()),
        ({"eos_token_id": 5}, {5}),  # the template's end of turn still counts
        ({"eot_token_id": 6, "eom_token_id": 7, "eos_token_id": 2**32 - 1}, {6, 7}),
        ({"eos_token_ids": [8, 9, 700]}, {8, 9}),
    ],
)
def test_stop_tokens(load, changes, others):
    model, tokenizer = load(changes=changes)
    assert model._stop_tokens == {*others, *map(tokenizer.token_to_id, ("<|im_end|>", "<|endoftext|>"))}


@pytest.mark.parametrize(
    ("in_template", "ends"),
    [
        ("<start_of_turn> <end_of_turn>", "<end_of_turn>"),
        ("<|turn> <turn|> <|tool_response> <tool_response|>", "<turn|> <|tool_response>"),
        ("<|user|> <|assistant|> <|end|>", "<|end|>"),
        ("<|start|> <|channel|> <|message|> <|end|> <|return|>", "<|return|> <|call|>"),
        ("[gMASK] <|user|> <|assistant|> <|observation|>", "<|user|> <|observation|>"),
    ],
    ids=["gemma3", "gemma4", "phi", "harmony", "glm"],
)
def test_the_template_says_which_markers_end_a_turn(load, in_template, ends):
    markers = sorted({*in_template.split(), "<|end|>", "<|call|>", "<|user|>", "<eos>"})
    changes = {"tokens": [*markers, "a", "b", "ab"], "token_type": [3] * len(markers) + [1] * 3, "merges": ["a b"]}
    model, _ = load(changes=changes | {"tokenizer.chat_template": in_template})
    assert {markers[token] for token in model._stop_tokens if token < len(markers)} == {*ends.split(), "<eos>"}


def test_a_file_without_a_tokenizer(load):
    model, _ = load(changes={"model": "none"})
    assert len(model.generate([1, 2], max_tokens=1).tokens) == 1
    with refused("needs a tokenizer"):
        model.generate("Hi")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "tokenizer of the kind 't5', but nybble reads only byte-level BPE"),
        ({"pre": "falcon"}, "pre-tokenizer 'falcon', but nybble knows only gpt-2, "),
        ({"pre": None}, "pre-tokenizer None"),
        ({"merges": None}, "tokenizer.ggml.merges is None"),
        ({"merges": ["nosuch token"]}, "tokenizer of .* cannot be read"),
        ({"merges": ["ab"]}, "tokenizer of .* cannot be read"),
        ({"tokens": [1, 2]}, "tokens is .* must be an array of str"),
        ({"tokens": ["a"] * 701}, "701 tokens, but the model has 700"),
        ({"token_type": [1]}, "700 tokens, but 1 token types"),
        ({"add_bos_token": True, "bos_token_id": None}, "no valid bos_token_id"),
        ({"tokenizer.chat_template": 3}, "chat_template is 3"),
    ],
)
def test_bad_tokenizers(load, changes, message):
    with refused(message):
        load(changes=changes)
