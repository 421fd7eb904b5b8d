"""The cases of the token-by-token delta rule for tests/ops/test_declared.py."""

from nybble.ops.delta_steps import steps_arguments
from support.cases import Case, joined
from support.pools import random_call


def _case(call):
    _, arrays, integers = steps_arguments(*call.inputs, call.state, **call.options, out_dtype="float32")
    return Case(arrays, integers, joined(*call.expected()), joined, 1e-5)


def delta_steps():
    indices = {"offsets": [0, 2, 5], "slots": [[4, 0, 2], [1, 5, 3]], "accepted": [3, 1]}
    return _case(random_call(6, 7, raw=(), normalize=True, checkpoints=[[1, 6], [-1, 0]], **indices))


def delta_replay():
    return _case(random_call(6, 3, channels=True, raw=(24,), lower_bound=-5, room=4, slots=[2, 0], accepted=[4, 1]))


CASES = {"delta_steps": delta_steps, "delta_replay": delta_replay}
