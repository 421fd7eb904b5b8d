"""Streaming, around a backend that says what the test tells it to."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

import nybble
from nybble.checkpoint import Checkpoint
from nybble.engine.pieces import Detokenizer, StopFinder
from nybble.engine.text import Text
from nybble.models import describe
from support.checkpoints import IM_END, byte_tokenizer, write_tokenizer
from support.errors import refused
from support.models import TINY

BYTES = byte_tokenizer()


class Scripted:
    """A backend and its only sequence. An exception in the script is raised when its turn comes."""

    running = False

    def __init__(self, script):
        self.script = script

    def sequence(self, capacity):
        return self

    def append(self, tokens, all_logits):
        pass

    def decode(self, n, sampling, stop_tokens):
        self.running = True
        try:
            for token in self.script[:n]:
                if isinstance(token, BaseException):
                    raise token
                yield token
        finally:
            self.running = False


@pytest.fixture
def saying(tmp_path):
    text = Text.find(Checkpoint(write_tokenizer(tmp_path)))

    def make(words, *more):
        backend = Scripted([*BYTES.encode(words).ids, *more])
        return nybble.Model(describe(TINY["llama3"]), backend, text, {IM_END}), backend

    return make


def test_characters_arrive_whole(saying):
    model, backend = saying("é日🙂!", IM_END)
    stream = model.stream("x")
    assert list(stream) == ["é", "日", "🙂", "!"]
    assert stream.reply == nybble.Reply("é日🙂!", backend.script, "stop")


@pytest.mark.parametrize(
    ("words", "options", "text", "count", "reason"),
    [
        ("one two", {"max_tokens": 3}, "one", 3, "length"),
        ("one<|im_end|>two", {"max_tokens": 4}, "one", 4, "stop"),
        ("<|im_end|>", {}, "", 1, "stop"),
        ("a🙂", {"max_tokens": 3}, "a\ufffd", 3, "length"),
        ("one two three", {"stop": "two"}, "one ", 7, "stop"),
        ("one two three", {"stop": ["three", "e t"]}, "on", 5, "stop"),
        ("aaab", {"stop": "aab"}, "a", 4, "stop"),
        ("é🙂!", {"stop": "🙂"}, "é", 6, "stop"),
        ("one two", {"stop": "two", "max_tokens": 6}, "one tw", 6, "length"),
        ("one tw<|im_end|>", {"stop": "two"}, "one tw", 7, "stop"),
    ],
)
def test_how_replies_end(saying, words, options, text, count, reason):
    model, backend = saying(words)
    assert model.generate("x", **options) == nybble.Reply(text, backend.script[:count], reason)
    assert "".join(model.stream("x", **options)) == text
    assert not backend.running


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("abc", max_size=20), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_cut_where_a_plain_search_does(text, stops):
    seen = next((text[:n] for n in range(len(text)) if any(stop in text[:n] for stop in stops)), text)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
    finder = StopFinder(tuple(stops))
    pieces = [finder.push(letter, last=i == len(text) - 1) for i, letter in enumerate(text) if not finder.found]
    assert "".join(pieces) == expected


def test_sentencepiece_keeps_its_spaces():
    vocabulary = ["▁one", "▁two", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    for prompt in ([0], [0, 2, 3]):
        detokenizer = Detokenizer(tokenizer.decode, prompt)
        assert [detokenizer.push(token) for token in (2, 3, 1, 99, 0)] == ["", "é", " two", "", " one"]
        assert Detokenizer(tokenizer.decode, prompt).push(1) == " two"


def test_close_stops_the_backend(saying):
    model, backend = saying("abcdef")
    stream = model.stream("x")
    assert next(stream) == "a"
    assert backend.running
    with refused("no reply yet", RuntimeError):
        _ = stream.reply
    stream.close()
    assert not backend.running
    assert list(stream) == []
    assert stream.reply == nybble.Reply("a", backend.script[:1], "stop")


def test_leaving_a_loop_stops_the_backend(saying):
    model, backend = saying("abcdef")
    for _ in model.stream("x"):
        assert backend.running
        break
    assert not backend.running


def test_an_interrupt_ends_the_stream_and_keeps_what_was_read(saying):
    model, _ = saying("ab", KeyboardInterrupt())
    stream = model.stream("x")
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    assert stream.reply.text == "ab"


def test_an_interrupt_between_tokens_stops_the_backend(saying, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, backend = saying("abc")
    monkeypatch.setattr(Detokenizer, "push", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate("x")
    assert not backend.running
