"""Streaming, around a backend that says what the test tells it to."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers.convert_slow_tokenizer import bytes_to_unicode

import nybble
from nybble._checks import NonFiniteLogitsError
from nybble.checkpoint import Checkpoint
from nybble.models import describe
from nybble.text import Text
from nybble.text.detokenizer import Detokenizer, StopFinder
from nybble.text.stops import find_stop_tokens
from support.checkpoints import IM_END, byte_tokenizer, write_json, write_tokenizer
from support.errors import refused
from support.models import TINY
from support.tokenizer_folders import tokenizer_of

BYTES = byte_tokenizer()


class Scripted:
    """A backend and its only sequence. In its turn, an exception in the script is raised, or a function called."""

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
                yield token() if callable(token) else token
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
    text = Text(tokenizer, {}, {})
    for prompt in ([0], [0, 2, 3], [0, 99]):
        detokenizer = Detokenizer(text, prompt)
        assert [detokenizer.push(token) for token in (2, 3, 1, 99, 0)] == ["", "é", " two", "", " one"]
        assert Detokenizer(text, prompt).push(1) == " two"


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
@pytest.mark.parametrize(
    ("data", "pieces"),
    [
        ("€".encode() + b"\x80", ["", "", "€", "\ufffd"]),
        (b"\x80" + "€A".encode(), ["\ufffd", "", "", "€", "A"]),
        (b"\x80" * 5, ["\ufffd"] * 5),
        (b"\xe2" * 3 + b"A", ["", "\ufffd", "\ufffd", "\ufffdA"]),
        ("\ufffd".encode() * 2, ["", "", "\ufffd"] * 2),
    ],
)
def test_a_broken_character_spoils_and_delays_no_other(kind, data, pieces):
    tokenizer = tokenizer_of(kind)
    spell = bytes_to_unicode().get if kind == "byte-level" else "<0x{:02X}>".format
    detokenizer = Detokenizer(Text(tokenizer, {}, {}), tokenizer.encode("x").ids)
    assert [detokenizer.push(tokenizer.token_to_id(spell(byte))) for byte in data] == pieces


def test_tokens_that_all_end_within_a_character_keep_coming():
    spell = bytes_to_unicode().get
    tokenizer = Tokenizer(models.BPE({spell(0xC3): 0, spell(0xA9) + spell(0xC3): 1}, []))
    tokenizer.decoder = decoders.ByteLevel()
    detokenizer = Detokenizer(Text(tokenizer, {}, {}), [])
    assert [*map(detokenizer.push, (0, 1, 1)), detokenizer.rest()] == ["", "é", "é", "\ufffd"]


@pytest.mark.parametrize(("generation", "text"), [({"eos_token_id": IM_END}, "abcd"), ({"eos_token_id": None}, "a")])
def test_the_stop_token_of_generation_config_wins(tmp_path, generation, text):
    write_json(tmp_path / "generation_config.json", generation)
    checkpoint, stale = Checkpoint(write_tokenizer(tmp_path)), {"eos_token_id": BYTES.token_to_id("b")}
    stops = find_stop_tokens(stale | {"text_config": stale}, checkpoint, Text.find(checkpoint), 1000)
    backend = Scripted(BYTES.encode("abcd<|im_end|>e").ids)
    assert nybble.Model(describe(TINY["llama3"]), backend, Text.find(checkpoint), stops).generate("x").text == text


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


@pytest.mark.parametrize("error", [NonFiniteLogitsError(), MemoryError(), KeyboardInterrupt()])
def test_a_failure_is_not_a_normal_end(saying, error):
    model, backend = saying("ab", error)
    with pytest.raises(type(error)), model.stream("x") as stream:
        list(stream)
    assert list(stream) == []
    assert stream.reply == nybble.Reply("ab", backend.script[:2], "error")


@pytest.mark.parametrize("token", [BYTES.token_to_id("b"), 1000], ids=["with text", "without"])
def test_close_ends_the_loop_of_another_thread(saying, token):
    waiting = threading.Event()

    def until_closed():
        waiting.set()
        while not stream._draft.closed:
            time.sleep(0.001)
        return token

    model, backend = saying("a", until_closed, token, AssertionError("it went on"))
    stream = model.stream("x")
    with ThreadPoolExecutor() as pool:
        pieces = pool.submit(list, stream)
        waiting.wait()
        stream.close()
        assert not backend.running
        assert stream.reply == nybble.Reply("a", backend.script[:1], "stop")
        assert pieces.result() == ["a"]


def test_close_from_within_a_step_as_a_signal_handler_would(saying):
    model, backend = saying("a", lambda: stream.close() or 1, 2)
    stream = model.stream("x")
    assert list(stream) == ["a"]
    assert not backend.running


def test_two_readers_take_turns(saying):
    model, _ = saying("", *[lambda: time.sleep(0.001) or BYTES.token_to_id("a")] * 20)
    stream = model.stream("x")
    with ThreadPoolExecutor() as pool:
        assert "".join(pool.map("".join, [stream, stream])) == stream.reply.text == "a" * 20
