"""Two ways to find the likeliest tokens without reading all of an exact LM head."""

import numpy as np

import nybble

rng = np.random.default_rng(0)
matrix = rng.standard_normal((4096, 256), np.float32) / 16
exact, low_bit = nybble.Weight.from_dense(matrix), nybble.quantize(matrix, "nvfp4")
x = rng.standard_normal((1, 256), np.float32)

# The low-bit head makes a shortlist, and the exact one ranks it.
_, shortlist = nybble.head_topk(x, low_bit, 64)
_, best = nybble.topk(nybble.indexed_logits(x, exact, shortlist), 5, ids=shortlist)
print("the best of all:", best[0])

# A draft model scores only the commonest tokens, and those that the target model has lately favored.
vocabulary = nybble.DraftVocabulary(exact, range(256), tail_size=16).update(best[0, :2])
_, drafts, _ = vocabulary.topk(x, 5)
print("the best drafts:", drafts[0])
