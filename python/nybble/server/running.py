"""The listening socket, and the server's life from its start to SIGTERM."""

import asyncio
import gc
import ipaddress
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable

import uvicorn

from nybble._checks import show
from nybble.server.app import application
from nybble.server.connection import Connection
from nybble.server.guards import Access
from nybble.server.served import ServedModel
from nybble.server.traffic import Traffic

_IDLE_SECONDS = 120  # longer than clients and proxies keep a connection, so that none is closed under a new request
_LAST_WORDS = 5  # seconds for the errors to go out, once draining has run out of time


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
    """Serves until a signal comes. `on_ready` gets the server's URL."""
    traffic = Traffic(served.engine, served.name, max_requests)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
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
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1024 are too few connections
    gc.freeze()  # a full collection stops every stream, and need not go through the model
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn passes the signal on once it has drained
    try:
        listener.listen()
    except OSError as error:  # another program has taken the port while the model loaded
        raise OSError(f"cannot listen on port {listener.getsockname()[1]}: {error.strerror}") from None
    Server(config).run([listener])
