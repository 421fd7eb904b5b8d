"""The cases of the recurrent ops on pools of states for tests/ops/test_declared.py."""

from nybble.ops.conv import causal_conv_arguments
from nybble.ops.delta_steps import steps_arguments
from support.cases import Case, joined
from support.conv_pools import conv_call, expected_conv
from support.pools import random_call


def _case(call):
    _, arrays, integers = steps_arguments(*call.inputs, call.state, **call.options, out_dtype="float32")
    return Case(arrays, integers, joined(*call.expected()), joined, 1e-5)


def delta_steps():
    indices = {"offsets": [0, 2, 5], "slots": [[4, 0, 2], [1, 5, 3]], "accepted": [3, 1]}
    return _case(random_call(6, 7, raw=(), normalize=True, checkpoints=[[1, 6], [-1, 0]], **indices))


def delta_replay():
    return _case(random_call(6, 3, channels=True, raw=(24,), lower_bound=-5, room=4, slots=[2, 0], accepted=[4, 1]))


def conv_replay():
    indices = {"offsets": [0, 3, 5], "slots": [2, 0], "accepted": [3, 1], "checkpoints": [[1, 3], [-1, 0]]}
    call = conv_call(6, 4, room=3, activation="silu", **indices)
    expected, states = joined(*expected_conv(**call)), [call.pop("state"), call.pop("drafts")]
    arrays, integers = causal_conv_arguments(**call)
    return Case(arrays + states, integers, expected, joined, 5e-3)


CASES = {case.__name__: case for case in (delta_steps, delta_replay, conv_replay)}
