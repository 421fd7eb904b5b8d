"""Streaming, of a model that says what the test tells it to."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers.convert_slow_tokenizer import bytes_to_unicode

import nybble
from nybble._checks import NonFiniteLogitsError
from nybble.engine.requests import Request
from nybble.text import Text
from nybble.text.detokenizer import Detokenizer, StopFinder
from support.checkpoints import IM_END, byte_tokenizer, write_json, write_tokenizer
from support.errors import refused
from support.models import TINY, arrays_of, random_model
from support.scripted import dictate, is_idle
from support.tokenizer_folders import tokenizer_of

BYTES = byte_tokenizer()


CONFIG = TINY["llama3"]
A = BYTES.token_to_id("a")


def scripted(folder, script, **config):
    """It continues a prompt of one token. In its turn, an exception in the script is raised, or a function called."""

    def next_token(tokens):
        token = script[len(tokens) - 1]
        if isinstance(token, BaseException):
            raise token
        return token() if callable(token) else token

    model = nybble.Model.from_arrays(CONFIG | config, arrays_of(random_model(CONFIG)), device="cpu", tokenizer=folder)
    dictate(model, next_token)
    return model


@pytest.fixture
def saying(tmp_path):
    def make(words, *more):
        script = [*BYTES.encode(words).ids, *more]
        return scripted(write_tokenizer(tmp_path), script, eos_token_id=IM_END), script

    return make


def until_cancelled(model):
    """A step that lasts until nobody wants it. One after it would be an error."""

    def step():
        (request,) = model()._engine._scheduler.running
        while not request.cancelled:
            time.sleep(0.001)
        return A

    return step


def test_characters_arrive_whole(saying):
    model, script = saying("é日🙂!", IM_END)
    stream = model.stream("x")
    assert list(stream) == ["é", "日", "🙂", "!"]
    assert stream.reply == nybble.Reply("é日🙂!", script, "stop")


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
        ("one<|im_end|>two", {"stop_tokens": [BYTES.token_to_id("w")]}, "one<|im_end|>t", 6, "stop"),
        ("<|im_end|>ab", {"stop_tokens": (), "max_tokens": 2}, "<|im_end|>a", 2, "length"),
    ],
)
def test_how_replies_end(saying, words, options, text, count, reason):
    model, script = saying(words)
    assert model.generate("x", **options) == nybble.Reply(text, script[:count], reason)
    assert "".join(model.stream("x", **options)) == text
    assert is_idle(model)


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
        (b"A\xe2A", ["A", "", "\ufffdA"]),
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
    model = scripted(
        write_tokenizer(tmp_path), BYTES.encode("abcd<|im_end|>e").ids, eos_token_id=BYTES.token_to_id("b")
    )
    assert model.generate("x").text == text


def test_close_stops_the_request(saying):
    model, script = saying("abc", until_cancelled(lambda: model), A, A)
    stream = model.stream("x", max_tokens=6)
    assert next(stream) == "a"
    with refused("no reply yet", RuntimeError):
        _ = stream.reply
    stream.close()
    assert is_idle(model)
    assert len(stream._request.pieces) <= 4
    assert list(stream) == []
    assert stream.reply == nybble.Reply("a", script[:1], "stop")


def test_leaving_a_loop_stops_the_request(saying):
    model, _ = saying("a", until_cancelled(lambda: model))
    for _ in model.stream("x"):
        assert model._engine.statistics().running == 1
        break
    assert is_idle(model)


def interrupt(*_, **__):
    raise KeyboardInterrupt


def test_an_interrupt_ends_the_stream_and_keeps_what_was_read(saying, monkeypatch):
    model, script = saying("ab", until_cancelled(lambda: model))
    stream = model.stream("x")
    assert [next(stream), next(stream)] == ["a", "b"]
    monkeypatch.setattr(Request, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    assert stream.reply == nybble.Reply("ab", script[:2], "error")
    assert is_idle(model)


@pytest.mark.parametrize("call", ["generate", "generate_batch"])
def test_an_interrupt_stops_a_whole_reply(saying, monkeypatch, call):
    model, _ = saying("a", until_cancelled(lambda: model))
    monkeypatch.setattr("nybble.engine.model.SimpleQueue", type("Queue", (SimpleQueue,), {"get": interrupt}))
    with pytest.raises(KeyboardInterrupt):
        getattr(model, call)("x" if call == "generate" else ["x"])
    assert is_idle(model)


@pytest.mark.parametrize(("cause", "error"), [(None, NonFiniteLogitsError), (MemoryError(), MemoryError)])
def test_a_failure_is_not_a_normal_end(saying, cause, error):
    model, script = saying("ab", cause)
    with pytest.raises(error), model.stream("x") as stream:
        list(stream)
    assert list(stream) == []
    assert stream.reply == nybble.Reply("ab", script[:2], "error")
    with pytest.raises(error):
        model.generate("x")
    assert model.generate("x", max_tokens=2).text == "ab"


def test_close_ends_the_loop_of_another_thread(saying):
    model, script = saying("a", until_cancelled(lambda: model))
    stream, has_read = model.stream("x"), threading.Event()
    with ThreadPoolExecutor() as pool:
        pieces = pool.submit(lambda: [has_read.set() or piece for piece in stream])
        has_read.wait()
        stream.close()
        assert stream.reply == nybble.Reply("a", script[:1], "stop")
        assert pieces.result() == ["a"]


def test_close_from_a_signal_handler_ends_the_loop(saying):
    def signal_the_reader():
        has_read.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return until_cancelled(lambda: model)()

    model, _ = saying("a", signal_the_reader)
    has_read, previous = threading.Event(), signal.signal(signal.SIGUSR1, lambda *_: stream.close())
    try:
        stream = model.stream("x")
        assert [has_read.set() or piece for piece in stream] == ["a"]
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_two_readers_take_turns(saying):
    model, _ = saying("", *[lambda: time.sleep(0.001) or A] * 20)
    stream = model.stream("x", max_tokens=20)
    with ThreadPoolExecutor() as pool:
        assert "".join(pool.map("".join, [stream, stream])) == stream.reply.text == "a" * 20


def test_a_task_reads_without_blocking_its_loop(saying):
    """The model goes on only once another task of the same loop has run."""
    go = threading.Event()
    model, script = saying("", lambda: go.wait() and A, *BYTES.encode("é!").ids, IM_END)

    async def read():
        async with model.stream("x") as stream:
            return [piece async for piece in stream], stream.reply

    async def main():
        readers = asyncio.gather(read(), read())
        await asyncio.sleep(0.01)
        go.set()
        return await readers

    assert asyncio.run(main()) == [(["a", "é", "!"], nybble.Reply("aé!", [A, *script[1:]], "stop"))] * 2


def test_a_cancelled_task_stops_its_request(saying):
    model, _ = saying("a", until_cancelled(lambda: model))

    async def main():
        stream = model.stream("x")
        assert await anext(stream) == "a"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        return stream

    assert asyncio.run(main()).reply.text == "a"
    assert is_idle(model)
