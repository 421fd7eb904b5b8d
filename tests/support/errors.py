from contextlib import contextmanager

import pytest


@contextmanager
def refused(match, kind=ValueError):
    """Expect an error whose message is one short line."""
    with pytest.raises(kind, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 400
