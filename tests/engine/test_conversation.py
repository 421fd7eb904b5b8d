"""A chat must answer as `generate` does, while reading only what is new."""

import numpy as np
import pytest

import nybble
from nybble.engine.conversation import Conversation
from nybble.engine.eager import CpuSequence
from nybble.layers import Sampling
from support.checkpoints import CHATML, write_tokenizer
from support.errors import refused
from support.models import SMOL, TINY, arrays_of, oracle_logits, random_model, random_tokens, relative_error

CONFIG = TINY["qwen3_5-ratio3"]
TURNS = [f"Question {i}: {'why? ' * 12}" for i in range(4)]
SAMPLING = {"temperature": 1.0, "repetition_penalty": 1.2, "seed": 7}

# As in Qwen3.5, the prompt for a reply opens a think block that earlier turns do not have.
THINKING = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n\n</think>\n\n{% endif %}")
MARKS_THE_LAST = CHATML.replace("{{ m.content }}", "{% if loop.last %}Now: {% endif %}{{ m.content }}")
COUNTS_FIRST = "{{ messages | length }}" + CHATML
REFUSES_PROBES = "{% if not add_generation_prompt %}{{ raise_exception('no') }}{% endif %}" + THINKING


@pytest.fixture(scope="module")
def oracle():
    return random_model(CONFIG)


@pytest.fixture
def model_with(oracle, tmp_path):
    def make(template, config=CONFIG):
        folder = write_tokenizer(tmp_path, chat_template=template)
        return nybble.Model.from_arrays(config, arrays_of(oracle), device="cpu", tokenizer=folder)

    return make


@pytest.fixture
def prefilled(monkeypatch):
    """The number of tokens in each prefill."""
    counts, append = [], CpuSequence.append

    def counting(self, tokens, all_logits):
        counts.append(len(tokens))
        return append(self, tokens, all_logits)

    monkeypatch.setattr(CpuSequence, "append", counting)
    return counts


def talk(model, prefilled, turns=TURNS, read=list, max_tokens=6, sampling=SAMPLING):
    """Checks each reply against a fresh start, and gives the length of each prompt and how much of it was read."""
    conversation, messages, counts = Conversation(model), [], []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        prefilled.clear()
        stream = conversation.stream(messages, max_tokens, Sampling(**sampling), ())
        counts.append((len(model.tokenize(messages)), sum(prefilled)))
        assert counts[-1] == (conversation.length, conversation.length - conversation.reused)
        pieces = read(stream)
        assert pieces == read(model.stream(messages, max_tokens=max_tokens, **sampling))
        messages.append({"role": "assistant", "content": "".join(pieces)})
    return np.array(counts).T


@pytest.mark.parametrize(
    ("template", "again"),
    [(CHATML, 11), (THINKING, 30), (REFUSES_PROBES, 30), (MARKS_THE_LAST, 90)],
    ids=["plain", "thinking", "refusing", "marking"],
)
def test_each_turn_reads_little_more_than_it_adds(model_with, prefilled, template, again):
    """`again` is the end of a prompt that the next need not share: the assistant's opening, or the last message."""
    lengths, read = talk(model_with(template), prefilled)
    assert read[0] == lengths[0]
    assert (read[1:] <= np.diff(lengths) + again).all()


def test_a_prompt_that_shares_nothing_is_read_whole(model_with, prefilled):
    lengths, read = talk(model_with(COUNTS_FIRST), prefilled)
    assert read.tolist() == lengths.tolist()


def test_replies_that_are_left_unfinished(model_with, prefilled):
    lengths, read = talk(model_with(THINKING), prefilled, read=lambda stream: [next(stream, "")])
    assert (read[1:] <= np.diff(lengths) + 30).all()


def test_a_sequence_that_ran_ahead_of_its_reader(model_with, prefilled, monkeypatch):
    """As on a GPU, which has appended more than it has yielded when it is stopped."""
    decode = CpuSequence.decode

    def eager(*arguments):
        yield from list(decode(*arguments))

    monkeypatch.setattr(CpuSequence, "decode", eager)
    lengths, read = talk(model_with(CHATML), prefilled, read=lambda stream: [next(stream, "")], max_tokens=20)
    assert (read[1:] <= np.diff(lengths) + 11).all()


def test_a_real_reply_is_not_read_again(prefilled):
    turns = ["What is the capital of France?", "And of Italy?"]
    lengths, read = talk(nybble.load(SMOL, device="cpu"), prefilled, turns, max_tokens=8, sampling={})
    assert read[1] <= lengths[1] - lengths[0] - 7


def test_a_conversation_that_outgrows_the_model(model_with, prefilled):
    with refused("prompt has .* tokens, but must leave room for a reply within the model's 150"):
        talk(model_with(CHATML, CONFIG | {"max_position_embeddings": 150}), prefilled)


def test_a_sequence_is_copied_to_any_capacity_that_holds_it(model_with, oracle):
    tokens, sequence = random_tokens(CONFIG, 30), model_with(CHATML)._backend.sequence(12)
    sequence.append(tokens[:10], False)
    tight = sequence.copy(10)
    sequence.append([0, 0], False)
    assert relative_error(tight.copy(30).append(tokens[10:], True), oracle_logits(oracle, tokens)[10:]) < 1e-4
    assert tight.tokens == tokens[:10]
