"""Swap a model's linear layers for low-bit ones, and train a low-rank adapter through them."""

import torch

import nybble.torch

torch.manual_seed(0)
place = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.float16}
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 64)).to(**place)
x = torch.randn(32, 256, **place)
exact = model(x).detach()

nybble.torch.swap_linears(model, "nvfp4")
print(model)
print(f"relative error: {(model(x) - exact).norm() / exact.norm():.3f}")

adapter = torch.nn.Sequential(torch.nn.Linear(256, 8), torch.nn.Linear(8, 256)).to(**place)
optimizer = torch.optim.SGD(adapter.parameters(), lr=0.01)
for step in range(21):
    loss = (model(x + adapter(x)) - exact).square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"loss: {loss:.3f}")
