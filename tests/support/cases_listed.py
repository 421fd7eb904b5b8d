"""The cases of `mla_attention` and `sparse_attention` for tests/ops/test_declared.py."""

from nybble.ops.listed import mla_arguments, sparse_arguments
from support import listed
from support.cases import Case


def mla_attention():
    inputs = listed.mla_inputs([37, 5, 20], [1, 5, 2], extra=9) | {"value_dim": 24}
    return Case(*mla_arguments(**inputs), listed.expected_mla(**inputs), tolerance=5e-3)


def sparse_attention():
    inputs = listed.sparse_inputs()
    return Case(*sparse_arguments(**inputs), listed.expected_sparse(**inputs), tolerance=5e-3)


CASES = {case.__name__: case for case in (mla_attention, sparse_attention)}
