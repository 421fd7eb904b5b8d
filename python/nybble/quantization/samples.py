"""The tokens that a model is calibrated on: some that it writes itself, or a share of a user's documents."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from itertools import cycle, islice
from math import prod

import numpy as np

from nybble.engine import memory
from nybble.layers import Architecture, Cache, find
from nybble.layers.batch import PAGE_TOKENS
from nybble.quantization.documents import Document, encode
from nybble.quantization.layerwise import Layerwise, Sequences
from nybble.quantization.prompts import OPENINGS, QUESTIONS
from nybble.reference.types import Floats
from nybble.text import Text

# For models of up to so many parameters. Larger ones lose less to rounding, and each token costs them more.
_TOKENS = ((400e6, 12288), (3e9, 8192), (np.inf, 4096))
_TOKENS_PER_COLUMN = 8  # of the widest matrix, beyond which more text tells little
_SEQUENCES = 48  # that are written at once
_LONGEST = 512  # tokens of a sequence
_SECTION = 16384  # characters of a long text, of which only some sections need to be tokenized
_FIXED_DATE = "{% macro strftime_now(format) %}1 March 2025{% endmacro %}"  # or the result would change by the day


def usual_tokens(architecture: Architecture) -> int:
    """It depends on the model alone, so that the result does not depend on how fast the machine is."""
    by_size = next(tokens for limit, tokens in _TOKENS if memory.parameters(architecture) <= limit)
    return min(by_size, _TOKENS_PER_COLUMN * max(tensor.shape[-1] for tensor in architecture.tensors()))


def cache_bytes(architecture: Architecture, tokens: int) -> int:
    """The most that the caches of all layers take while `written` runs."""
    entries = {"paged": min(tokens + _SEQUENCES * PAGE_TOKENS, _SEQUENCES * _LONGEST), "state": _SEQUENCES}
    return sum(4 * entries[cache.kind] * prod(cache.shape) // cache.ratio for cache in find(Cache, architecture))


def from_documents(
    documents: Sequence[Document], text: Text, architecture: Architecture, tokens: int, seed: int
) -> list[list[int]]:
    """Pieces from all over the documents, up to `tokens` in all. Each opens as a prompt would, such as with BOS."""
    text, rng, pieces = _undated(text), np.random.default_rng(seed), []
    opening, longest = text.encode("")[:1], _longest(architecture)
    step, found = max(longest - len(opening), 1), 0
    sections = [section for document in documents for section in _sections(document)]
    for i in rng.permutation(len(sections)):
        ids = encode(sections[i], text, architecture.vocab_size)
        pieces += [ids[:longest]] + [opening + ids[at : at + step] for at in range(longest, len(ids), step)]
        if (found := found + len(ids)) > 32 * tokens:  # enough to choose from
            break
    sample = []
    for i in rng.permutation(len(pieces)):
        if piece := pieces[i][:tokens]:
            sample.append(piece)
            tokens -= len(piece)
    if not sample:
        raise ValueError("the text has no tokens to calibrate on")
    return sample


def prompts(text: Text | None, architecture: Architecture, rng: np.random.Generator) -> Iterator[list[int]]:
    """Without end: two openings of documents, and then a question if the model can chat.

    A model without a tokenizer starts from random tokens.
    """
    text = text and _undated(text)
    questions, openings, size = cycle(QUESTIONS), cycle(OPENINGS), architecture.vocab_size
    for is_chat in cycle((False, False, True)):
        ids = text.encode(next(openings)) if text and not is_chat else []
        if text and is_chat:
            try:
                ids = text.encode_chat([{"role": "user", "content": next(questions)}], {})
            except ValueError:  # it has no template, or one that needs more than a question
                continue
        yield [token for token in ids if token < size][: _longest(architecture) // 2] or [int(rng.integers(size))]


def written(
    model: Layerwise, text: Text | None, tokens: int, seed: int, advance: Callable[[int], None]
) -> list[list[int]]:
    """At most `tokens` in all: prompts, and what the model samples after them. `advance` counts the tokens."""
    architecture, rng = model.architecture, np.random.default_rng(seed)
    source, longest = prompts(text, architecture, rng), _longest(architecture)
    rounds, sample = -(-tokens // (_SEQUENCES * longest)), []
    with ExitStack() as stack, np.errstate(all="ignore"):
        # A small model stays in memory, which is faster. A large one is converted anew at each step, a layer at a time.
        stays = 4 * memory.parameters(architecture) < memory.available() / 3
        for layer in architecture.layers if stays else ():
            stack.enter_context(model.loaded(layer))
        for _ in range(rounds):
            batch = _within(list(islice(source, _SEQUENCES)), tokens // rounds // 2)
            steps = min((tokens // rounds - sum(map(len, batch))) // len(batch), longest - max(map(len, batch)))
            sequences, new = Sequences(architecture.layers, [len(ids) + steps for ids in batch]), batch
            for _ in range(steps):
                step = sequences.append(new)
                stream = model.embed(step.tokens)
                for layer in architecture.layers:
                    with nullcontext() if stays else model.loaded(layer):
                        model.run(layer, stream, step)
                new = [[token] for token in _draw(model.logits(stream[step.outputs]), rng)]
                batch = [ids + token for ids, token in zip(batch, new, strict=True)]
                advance(len(stream))
            sample += batch
    return sample


def _longest(architecture: Architecture) -> int:
    return min(_LONGEST, architecture.short_length or architecture.max_positions)


def _sections(document: Document) -> list[Document]:
    if not isinstance(document, str):
        return [document]
    return [document[start : start + _SECTION] for start in range(0, len(document), _SECTION)]


def _within(batch: list[list[int]], tokens: int) -> list[list[int]]:
    """The first prompts, as many as have so many tokens together."""
    count = int(np.searchsorted(np.cumsum([len(ids) for ids in batch]), tokens, "right"))
    return batch[:count] or [batch[0][: max(tokens, 1)]]


def _draw(logits: Floats, rng: np.random.Generator) -> list[int]:
    peaks = logits.max(axis=1, keepdims=True)
    if not np.isfinite(peaks).all():
        raise ValueError("the model's logits overflow float32, so it cannot write text; try --calibration none")
    totals = np.exp(logits - peaks).cumsum(axis=1, dtype=np.float64)
    return [int(row.searchsorted(rng.random() * row[-1])) for row in totals]


def _undated(text: Text) -> Text:
    text = copy.copy(text)
    text._templates = {name: source and _FIXED_DATE + source for name, source in text._templates.items()}
    return text
