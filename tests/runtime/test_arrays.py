"""Views of a DeviceArray against NumPy's. They are arithmetic on addresses, so they need no GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nybble.runtime.arrays import DeviceArray

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
shapes = arrays.array_shapes(min_dims=1, max_dims=4, max_side=6)


def twins(shape):
    host = np.zeros(shape, np.float16)
    return host, DeviceArray(host.ctypes.data, shape, "float16", 0, host)


def assert_same_elements(ours, theirs):
    assert ours.shape == theirs.shape
    if theirs.size:
        assert ours.address == theirs.ctypes.data
        strides = zip(ours.strides, theirs.strides, theirs.shape, strict=True)
        assert all(a == b for a, b, size in strides if size > 1)


@seeded
@given(shapes, st.data())
def test_indexing(shape, data):
    host, array = twins(shape)
    key = data.draw(arrays.basic_indices(shape, min_dims=1, allow_newaxis=True))
    assert_same_elements(array[key], host[key])
    assert array[key].owner is host


@seeded
@given(shapes, st.data())
def test_reshape_gives_a_view_exactly_where_numpy_can(shape, data):
    host, array = twins(shape)
    key, axis = data.draw(st.tuples(*map(st.slices, shape))), data.draw(st.integers(0, len(shape) - 1))
    host, array = host[key].swapaxes(0, axis), array[key].swapaxes(0, axis)
    sizes, left = [], host.size
    for _ in range(data.draw(st.integers(0, 3))):
        sizes.append(data.draw(st.sampled_from([n for n in range(1, max(left, 1) + 1) if left % n == 0])))
        left //= sizes[-1]
    reshaped = host.reshape(*sizes, -1)
    if np.shares_memory(reshaped, host) or not host.size:
        assert_same_elements(array.reshape(*sizes, -1), reshaped)
    else:
        with pytest.raises(ValueError, match="has no view of shape"):
            array.reshape(*sizes, -1)


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda x: x[2], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[[0, 1]], TypeError),
        (lambda x: x[True], TypeError),
        (lambda x: x.reshape(4, -1), ValueError),
        (lambda x: x.reshape(-1, -1), ValueError),
    ],
)
def test_refusals(use, error):
    with pytest.raises(error):
        use(twins((2, 3))[1])


def test_broadcasting_repeats_only_axes_of_one():
    host, array = twins((3, 1, 5))
    assert_same_elements(array[1:].broadcast_to((2, 4, 5)), np.broadcast_to(host[1:], (2, 4, 5)))
    for shape in (6, 1, 5), (3, 5):
        with pytest.raises(ValueError, match="cannot broadcast"):
            array.broadcast_to(shape)
