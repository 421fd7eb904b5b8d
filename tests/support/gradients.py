import numpy as np
import torch


def expected_gradient(x, values, bias, dy, activation):
    """The gradient of `(linear(x, ...) * dy).sum()`, by torch's autograd over a dense float64 matrix."""
    x, values, bias, dy = (torch.from_numpy(array.astype(np.float64)) for array in (x, values, bias, dy))
    y = torch.nn.functional.linear(x.requires_grad_(), values, bias)
    if activation:
        gate, up = y.chunk(2, -1)
        y = torch.nn.functional.silu(gate) * up
    return torch.autograd.grad(y, x, dy)[0].numpy()
