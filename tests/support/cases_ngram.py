from nybble.ngram.ids import arguments
from nybble.ops.ngram_gate import gate_arguments
from support import ngram
from support.cases import Case, joined


def ngram_ids():
    oracle, (tokens, offsets, history) = ngram.oracle(), ngram.random_batch([3, 0, 1, 9])
    call = arguments(tokens, **oracle.hash, offsets=offsets, history=history)
    return Case(*call, oracle.ids(tokens, offsets, history), runs_on_gpu=False)


def ngram_gate():
    inputs = ngram.gate_inputs(3, 4, 40)
    return Case(*gate_arguments(**inputs), joined(*ngram.expected_gate(**inputs)), joined, 5e-3)


CASES = {"ngram_ids": ngram_ids, "ngram_gate": ngram_gate}
