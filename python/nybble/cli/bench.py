"""`nybble bench`."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from nybble.cli import options
from nybble.engine import arguments, speed
from nybble.engine.model import Model


def bench(
    source: options.Source = options.DEFAULT_MODEL,
    quantize: options.Quantize = None,
    keep: options.Keep = None,
    device: options.Device = "auto",
    tensor_parallel: options.TensorParallel = 1,
    blocks: options.Blocks = None,
    prompt_tokens: Annotated[int, Option(min=2, help="The length of the random prompt.")] = 520,
    tokens: Annotated[int, Option(min=1, help="Tokens to decode in each run.")] = 128,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = 1.0,
    trace: Annotated[
        Path | None, Option(dir_okay=False, help="Write one step's timeline to this file, for Perfetto. Needs a GPU.")
    ] = None,
) -> None:
    """Measure how fast a model decodes, and how near that is to the GPU's limit."""
    top_k = top_k or None
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": 0}
    arguments.sampling(1, sampling)  # refuses bad values before the download
    if trace and not (trace := trace.expanduser()).parent.is_dir():
        raise ValueError(f"--trace is {str(trace)!r}, but there is no such folder")
    model = options.load_model(
        source, device=device, tensor_parallel=tensor_parallel, blocks=blocks, quantize=quantize, keep=keep
    )
    architecture, on_gpu = model._architecture, model.device != "cpu"
    if trace and not on_gpu:
        raise ValueError("--trace records the megakernel, which needs a GPU; leave it out on the CPU")
    if prompt_tokens + tokens > architecture.max_positions:
        raise ValueError(f"--prompt-tokens and --tokens add up to more than the model's {architecture.max_positions}")
    context = model.context(prompt_tokens + tokens)
    prompt = np.random.default_rng(0).integers(architecture.vocab_size, size=prompt_tokens - 1)  # a run adds one
    if on_gpu:  # the first prompt of a size captures its graph
        context.copy().prefill(prompt)
    began = time.perf_counter()
    context.prefill(prompt)
    print(f"Prefill  {len(prompt) / (time.perf_counter() - began):,.0f} tokens/s")
    rate = speed.tokens_per_second(context, tokens, runs=7 if on_gpu else 1, **sampling)
    print(f"Decode   {rate:,.{0 if rate >= 10 else 2}f} tokens/s, for {tokens} tokens after {prompt_tokens}")
    if not on_gpu:
        return

    if trace:
        _write_trace(trace, model, lambda: context.copy().decode(min(tokens + 1, 8), stop_tokens=(), **sampling))

    from nybble.runtime import driver, meters

    gpu = driver.Device.get(int(model.device.removeprefix("cuda:")))
    read = rate * speed.bytes_per_token(architecture, prompt_tokens + tokens // 2, model._low_bit_bytes)
    limit = meters.read_limit(gpu)
    print(f"Memory   {read / 1e9:,.0f} GB/s, {read / limit:.0%} of the {limit / 1e9:,.0f} GB/s that {gpu.name} reads")
    efficiency = speed.tokens_per_joule(context, tokens, lambda: meters.joules(gpu), **sampling)
    unit = "tokens/J" if tensor_parallel == 1 else "tokens/J, counting only rank 0's GPU"
    print(f"Energy   {efficiency:.2f} {unit}" if efficiency else "Energy   unknown: NVML does not report it")


def _write_trace(path: Path, model: Model, decode: Callable[[], object]) -> None:
    from nybble.engine.gpu import GpuBackend
    from nybble.megakernel.timeline import Timeline

    backend = model._backend
    assert isinstance(backend, GpuBackend)
    if not backend.megakernel:
        raise ValueError(f"--trace records the megakernel, but this model decodes from graphs: {backend.declined}")
    timeline = Timeline.record(backend.megakernel, decode)
    path.write_text(json.dumps({"traceEvents": list(timeline.events()), "displayTimeUnit": "ns"}))
    print(f"\n{'Phase':<34} count  us in all  of them working")
    for name, count, elapsed, working in timeline.totals():
        print(f"{name:<34} {count:>5} {elapsed:>10.1f} {working:>16.1f}")
    print()
