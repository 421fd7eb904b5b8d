"""SentencePiece vocabularies in GGUF files, against the sentencepiece library."""

import io
from types import SimpleNamespace

import pytest
import sentencepiece
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.tokenization_utils_base import generate_merges

import nybble
from nybble.text.gguf import read_text
from support.errors import refused
from support.gguf_models import write_gguf
from support.models import TINY, arrays_of, random_model
from support.scripted import dictate

CONFIG = TINY["llama"] | {"vocab_size": 400, "num_hidden_layers": 1}
TEXTS = [
    "The banana and the bandana: an ananas, then these theses.",
    "def f(x):\n\tif x  >= 1234:\r\n        return    <b>x</b>  \n",
    " Crème brûlée, 日本語",
]


def trained(**options):
    """With Llama 2's settings."""
    llama = {"byte_fallback": True, "split_digits": True, "allow_whitespace_only_pieces": True}
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    sizes = {"model_type": "bpe", "vocab_size": 380, "character_coverage": 1.0}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=(file := io.BytesIO()), **llama, **plain, **sizes, **options
    )
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def keys_of(original):
    def kind(i):
        kinds = {"UNKNOWN": original.is_unknown, "CONTROL": original.is_control, "BYTE": original.is_byte}
        return int(TokenType[next((name for name, is_it in kinds.items() if is_it(i)), "NORMAL")])

    ids = list(range(len(original)))
    lists = {"tokens": original.id_to_piece(ids), "scores": original.get_score(ids), "token_type": [*map(kind, ids)]}
    return {"model": "llama", "pre": "default", "bos_token_id": 1, "eos_token_id": 2, **lists}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    arrays = arrays_of(random_model(CONFIG))

    def load(keys, tensors=None):
        keys = {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        path = tmp_path_factory.mktemp("gguf") / "model.gguf"
        return nybble.load(write_gguf(path, CONFIG, arrays, keys=keys, tensors=tensors), device="cpu")

    return load


@pytest.mark.parametrize("prefix", [True, False])
def test_texts_split_as_in_the_original(load, prefix):
    original = trained(add_dummy_prefix=prefix)
    model = load(keys_of(original) | ({} if prefix else {"add_space_prefix": False}))
    pieces = st.sampled_from([text[i : i + 6] for text in TEXTS for i in range(len(text))])

    @settings(derandomize=True, deadline=None, max_examples=150)
    @given(st.lists(pieces | st.text(max_size=3) | st.just("<0x41>"), min_size=1).map("".join).filter(bool))
    def check(text):
        expected = original.encode(text)
        assert model.tokenize(text) == [1, *expected]
        assert model.detokenize(expected) == original.decode(expected)

    check()


def check_against(model, original):
    for text in (*TEXTS, "a\n\n\n   <b>banana</b> 🙂"):
        expected = original.encode(text)
        assert model.tokenize(text) == [1, *expected]
        assert model.detokenize(expected) == text


@pytest.mark.parametrize("tag_type", [TokenType.USER_DEFINED, TokenType.NORMAL])
def test_user_defined_pieces_as_in_gemma_3(load, tag_type):
    """llama.cpp's converter spells their spaces as spaces. Other writers give tags no type of their own."""
    symbols = ["\n", "\n\n", "▁▁", "▁▁▁", "<b>"]
    original = trained(add_dummy_prefix=False, user_defined_symbols=symbols)
    keys = keys_of(original) | {"add_space_prefix": False}
    for symbol in symbols:
        keys["tokens"][i := original.piece_to_id(symbol)] = symbol.replace("▁", " ")
        keys["token_type"][i] = int(tag_type if symbol == "<b>" else TokenType.USER_DEFINED)
    check_against(load(keys), original)


def test_gemma_4_lists_its_merges(load):
    original = trained(add_dummy_prefix=False)
    keys = keys_of(original)
    vocabulary = {token: i for i, token in enumerate(keys["tokens"])}
    merges = generate_merges(vocabulary, dict(zip(keys["tokens"], keys["scores"], strict=True)))
    listed = {"model": "gemma4", "pre": None, "merges": [" ".join(pair) for pair in merges], "scores": [-1e3] * 380}
    check_against(load(keys | listed), original)


def test_the_markers_of_phi_3_swallow_the_whitespace_after_them():
    original = trained()
    keys = keys_of(original)
    keys |= {"tokens": [*keys["tokens"], "<|user|>"], "scores": [*keys["scores"], 0.0]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys["tokenizer.ggml.token_type"].append(int(TokenType.CONTROL))
    for architecture, rest in (("phi3", "the"), ("llama", "\nthe")):
        text, _ = read_text(SimpleNamespace(metadata=keys | {"general.architecture": architecture}), 400)
        assert text.encode("<|user|>\nthe") == [1, 380, *original.encode(rest)]
        assert text.encode("<s>\nthe") == [1, *original.encode("\nthe")]


def test_a_run_of_pieces_with_one_score_grows_from_its_start(load):
    """Llama 2's runs of spaces all have the lowest score."""
    tokens = ["<unk>", "<s>", "</s>", "▁", "▁▁", "▁▁▁", "▁▁▁▁"]
    keys = {"model": "llama", "tokens": tokens, "scores": [-1e9] * 7, "token_type": [2, 3, 3, 1, 1, 1, 1]}
    model = load(keys | {"add_bos_token": False, "add_space_prefix": False})
    assert [model.tokenize(" " * count) for count in (5, 6, 7)] == [[6, 3], [6, 4], [6, 5]]
    assert model.tokenize("ab ") == [0, 3]


def test_a_chat_and_its_reply(load):
    original, template = (
        trained(),
        "{% for m in messages %}{{ bos_token }}[INST] {{ m.content }}{{ eos_token }}{% endfor %}",
    )
    model = load(keys_of(original) | {"tokenizer.chat_template": template})
    chat = [{"role": "user", "content": "the </s>"}, {"role": "user", "content": "banana"}]
    prompt = [token for message in chat for token in (1, *original.encode(f"[INST] {message['content']}"), 2)]
    assert model.tokenize(chat) == prompt

    whole = [*prompt, *original.encode("these 🙂 theses"), 2]
    dictate(model, lambda tokens: whole[len(tokens)])
    assert model.generate(chat).text.lstrip() == "these 🙂 theses"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": None}, "tokenizer.ggml.scores is None"),
        ({"scores": [0.0]}, "380 tokens, but 1 scores"),
        ({"tokens": ["a" * 513], "scores": [0.0], "token_type": [1]}, "piece of 513 characters"),
    ],
)
def test_bad_vocabularies(load, changes, message):
    with refused(message):
        load(keys_of(trained()) | changes)
