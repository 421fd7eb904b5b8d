import pytest


@pytest.fixture
def several(device):
    """A `device` of a tier that runs several tokens in a step."""
    if not device.kernels.has_bf16:
        pytest.skip("this tier runs one token in a step")
    return device
