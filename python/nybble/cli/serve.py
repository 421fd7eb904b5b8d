"""`nybble serve`."""

import logging
from typing import Annotated

from typer import Option

from nybble._checks import one_line, show
from nybble.cli import options
from nybble.cli.terminal import note
from nybble.engine.defaults import Defaults


def serve(
    model: options.Source = options.DEFAULT_MODEL,
    name: Annotated[str | None, Option(help="What clients call the model. By default, what --model says.")] = None,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None, Option(envvar="NYBBLE_API_KEY", help="A key that clients must send. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name by which a server without a key is reached. May be repeated.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="Let web pages of this origin call the server. May be repeated.")
    ] = None,
    max_requests: Annotated[int, Option(min=1, help="The most replies that may run or wait. More get 429.")] = 1024,
    drain_seconds: Annotated[int, Option(min=0, help="How long requests may go on after SIGTERM.")] = 25,
    think: options.Think = None,
    prefix_cache: Annotated[bool, Option(help="Read only what is new in a prompt.")] = True,
    quantize: options.Quantize = None,
    keep: options.Keep = None,
    device: options.Device = "auto",
    tensor_parallel: options.TensorParallel = 1,
    blocks: options.Blocks = None,
    cache_memory: options.CacheMemory = None,
    speculate: options.Speculate = "auto",
) -> None:
    """Serve a model over HTTP, to clients of OpenAI's and Anthropic's APIs."""
    from nybble.server import guards, running, served

    access = guards.Access(api_key or (), allow_host or (), allow_origin or ())
    with running.bound_socket(host, port, access) as listener:
        placement = {"device": device, "blocks": blocks, "quantize": quantize, "keep": keep}
        placement |= {"tensor_parallel": tensor_parallel, "cache_memory": cache_memory}
        loaded = options.load_model(model, speculate, prefix_cache=prefix_cache, **placement)
        defaults = Defaults.read(model)
        serving = served.ServedModel(loaded, name or model, defaults, think)
        if unapplied := defaults.unapplied({}, serving.defaults, serving.context):
            listed = ", ".join(f"{one_line(key)} = {show(value)}" for key, value in unapplied.items())
            note(f"nybble: {defaults.origin} has {listed}, which nybble does not apply")

        def announce(url: str) -> None:
            note(f"Serving {one_line(serving.name)} at {url}")

        logging.basicConfig(handlers=[_Notes()], format="nybble: %(message)s")
        running.run(serving, listener, access, max_requests, drain_seconds, announce)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))
