"""A model that says what a test tells it to, through the real scheduler, sampler and detokenizer."""

import numpy as np

from nybble.layers.batch import PAGE_TOKENS


def dictate(model, next_token, drafts=False):
    """From now on the model's forward is `next_token(tokens so far)`, which is then far likelier than any other.

    It runs in the engine's thread, where it may wait or raise. None gives NaN logits. The tokens are kept by page, so
    that the prefix cache works. Returns the list of steps, each a list of its rows' (start, end). Unless there are
    `drafts`, each step has one new token of a reply.
    """
    backend, pages, steps = model._backend, {}, []

    def forward(segments, all_logits, drawn=()):
        steps.append([(segment.start, segment.end) for segment in segments])
        rows = []
        for tokens, start, table, *_ in segments:
            for position, token in enumerate(tokens, start):
                pages.setdefault(table[position // PAGE_TOKENS], [0] * PAGE_TOKENS)[position % PAGE_TOKENS] = token
            end = start + len(tokens)
            known = [token for page in table[: -(-end // PAGE_TOKENS)] for token in pages[page]]
            rows += [next_token(known[:length]) for length in range(start + 1 if all_logits else end, end + 1)]
        logits = np.zeros((len(rows), backend.architecture.vocab_size), np.float32)
        for row, token in zip(logits, rows, strict=True):
            row[token] = np.nan if token is None else 50
        return logits

    backend.forward, model._engine._speculator._runs_rounds = forward, drafts
    return steps


def is_idle(model):
    """Once its thread has had time to end: no request is left, and the pools hold only the prefix cache."""
    model._engine.settle(60)
    memory = model._backend.memory
    held = sum(pool.used * pool.entry_bytes for pool in memory.pools)
    return model._engine.statistics()[:2] == (0, 0) and held == memory.prefixes.evictable_bytes
