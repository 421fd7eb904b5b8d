"""With the prefix cache, a chat answers as it does without, while it reads little more than what is new."""

import numpy as np
import pytest

import nybble
from support.checkpoints import CHATML, write_tokenizer
from support.models import SMOL, TINY, arrays_of, random_model

TURNS = [f"Question {i}: {'why? ' * 12}" for i in range(4)]
SAMPLING = {"temperature": 1.0, "repetition_penalty": 1.2, "seed": 7}

# As in Qwen3.5, the prompt for a reply opens a think block that earlier turns do not have.
THINKING = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n\n</think>\n\n{% endif %}")
MARKS_THE_LAST = CHATML.replace("{{ m.content }}", "{% if loop.last %}Now: {% endif %}{{ m.content }}")
COUNTS_FIRST = "{{ messages | length }}" + CHATML


def talk(cached, fresh, turns, **options):
    """Checks each reply against a fresh start, and gives the length of each prompt and how much of it was read."""
    messages, counts = [], []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        reply = cached.generate(messages, **options)
        assert reply == fresh.generate(messages, **options)
        counts.append((reply.prompt_tokens, reply.prompt_tokens - reply.cached_tokens))
        messages.append({"role": "assistant", "content": reply.text})
    return np.array(counts).T


@pytest.fixture(params=["llama", "qwen3_5-ratio3"])
def talk_with(request, tmp_path):
    def run(template):
        config, folder = TINY[request.param], write_tokenizer(tmp_path, chat_template=template)
        arrays = arrays_of(random_model(config))
        models = (
            nybble.Model.from_arrays(config, arrays, device="cpu", tokenizer=folder, prefix_cache=is_on)
            for is_on in (True, False)
        )
        return talk(*models, TURNS, max_tokens=6, **SAMPLING)

    return run


@pytest.mark.parametrize("template", [CHATML, THINKING], ids=["plain", "thinking"])
def test_each_turn_reads_little_more_than_it_adds(talk_with, template):
    """What is read again is the assistant's opening, and the rest of its page."""
    lengths, read = talk_with(template)
    assert read[0] == lengths[0]
    assert (read[1:] < np.diff(lengths) + 32 + 64).all()


def test_a_template_that_rewrites_the_last_message_costs_one_more_turn(talk_with):
    lengths, read = talk_with(MARKS_THE_LAST)
    assert read[-1] < lengths[-1] - lengths[0] + 64


def test_a_prompt_that_shares_nothing_is_read_whole(talk_with):
    lengths, read = talk_with(COUNTS_FIRST)
    assert read.tolist() == lengths.tolist()


def test_a_real_reply_is_not_read_again():
    models = (nybble.load(SMOL, device="cpu", prefix_cache=is_on) for is_on in (True, False))
    lengths, read = talk(*models, ["Why is the sky blue?", "And the sea?"], max_tokens=32)
    assert lengths[0] < 64 == lengths[1] - read[1]
