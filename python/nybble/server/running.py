"""The listening socket, and the server's life from its start to SIGTERM."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from nybble._checks import show
from nybble.server.app import application
from nybble.server.connection import Connection
from nybble.server.guards import Access
from nybble.server.relay import Relay
from nybble.server.remote import RemoteEngine
from nybble.server.served import ServedModel
from nybble.server.traffic import Traffic
from nybble.text import sandbox

_IDLE_SECONDS = 120  # longer than clients and proxies keep a connection, so that none is closed under a new request
_LAST_WORDS = 5  # seconds for the errors to go out, once draining has run out of time
_GIL_SECONDS = 1e-3  # how long one thread may keep another waiting; Python's 5 ms are several steps
_ENDINGS = (signal.SIGINT, signal.SIGTERM)


def bound_socket(host: str, port: int, access: Access) -> socket.socket:
    """It does not listen yet. Binding comes first so that a bad address is refused before a long download."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {show(host)}, port {port}: {error.strerror}") from None
    if not (access.keys or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        listener.close()
        raise ValueError(f"other machines can reach {show(host)}, so the server needs --api-key or NYBBLE_API_KEY")
    return listener


def run(
    served: ServedModel,
    listener: socket.socket,
    access: Access,
    max_requests: int,
    drain_seconds: int,
    on_ready: Callable[[str], None],
) -> None:
    """Serves until a signal comes. `on_ready` gets the server's URL.

    The engine stays in this process. HTTP is spoken by a fork of it, which has the tokenizer without loading it again,
    and never touches the GPU.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1024 are too few connections
    try:
        listener.listen()
    except OSError as error:  # another program has taken the port while the model loaded
        raise OSError(f"cannot listen on port {listener.getsockname()[1]}: {error.strerror}") from None
    sandbox.stop_workers()  # the child starts its own, and this process renders no more templates
    sys.setswitchinterval(_GIL_SECONDS)
    gc.freeze()  # a full collection stops every stream, and need not go through the model
    engine_end, http_end = socket.socketpair()
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)  # until each process has its handlers
    if child := os.fork():
        listener.close()
        http_end.close()
        return _run_engine(served, engine_end, child)
    try:
        engine_end.close()
        served.engine = RemoteEngine(served.model._engine, http_end)
        _speak_http(
            served, listener, access, Traffic(served.engine, served.name, max_requests), drain_seconds, on_ready
        )
        os._exit(0)
    except BaseException:
        logging.getLogger("nybble.server").exception("the server failed")
    finally:
        os._exit(1)  # what would run at exit belongs to the parent


def _run_engine(served: ServedModel, line: socket.socket, child: int) -> None:
    """Until the child has ended, which a signal makes it do."""
    received = list[int]()

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGTERM)

    _handle_endings(pass_on)
    threading.Thread(target=served.prepare_grammars).start()
    with line:
        Relay(served.model, line).run()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise RuntimeError(f"the server's HTTP process ended with status {status}")
    if signal.SIGINT in received:
        raise KeyboardInterrupt


def _handle_endings(handler: Callable[[int, object], None]) -> None:
    for number in _ENDINGS:
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDINGS)


def _speak_http(
    served: ServedModel,
    listener: socket.socket,
    access: Access,
    traffic: Traffic,
    drain_seconds: int,
    on_ready: Callable[[str], None],
) -> None:
    signals = list[int]()

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: object) -> None:
            """One Ctrl-C also comes as the parent's SIGTERM. Only a second Ctrl-C ends the draining."""
            signals.append(sig)
            self.should_exit, self.force_exit = True, signals.count(signal.SIGINT) > 1

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await traffic.engine.connect()
            await super().startup(sockets)
            host, port = listener.getsockname()[:2]
            on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            threading.Thread(target=served.prepare_grammars).start()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            asyncio.get_running_loop().call_later(drain_seconds, traffic.close)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        application(served, traffic, access),
        loop="uvloop",
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=drain_seconds + _LAST_WORDS,
    )
    server = Server(config)
    _handle_endings(server.handle_exit)  # uvicorn does so too, but only while it runs
    server.run([listener])
