from nybble.ngram.ids import arguments
from support import ngram
from support.cases import Case


def ngram_ids():
    oracle, (tokens, offsets, history) = ngram.oracle(), ngram.random_batch([3, 0, 1, 9])
    call = arguments(tokens, **oracle.hash, offsets=offsets, history=history)
    return Case(*call, oracle.ids(tokens, offsets, history), runs_on_gpu=False)


CASES = {"ngram_ids": ngram_ids}
