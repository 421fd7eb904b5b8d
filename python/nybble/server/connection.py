"""Limits on a connection that uvicorn lacks. They apply before a key has been seen."""

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_PATIENCE = 60  # seconds for a client to send a request, or to take any of its output
_LARGEST_HEAD = 64 << 10


class Connection(HttpToolsProtocol):
    _head_bytes = 0  # received since the last byte of a body
    _arrival: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # With this the kernel drops a peer that has vanished or stopped reading, and all that waits for it.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _PATIENCE * 1000)
        self._arrival = self.loop.call_later(_PATIENCE, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._arrival.cancel()
        if self.timeout_keep_alive_task:  # after a reset, uvicorn would leave the connection to this timer
            self.timeout_keep_alive_task.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _LARGEST_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than the limit of {_LARGEST_HEAD >> 10} KiB.")

    def on_message_begin(self) -> None:
        self._arrival.cancel()
        self._arrival = self.loop.call_later(_PATIENCE, self.transport.abort)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > _LARGEST_HEAD:
            raise ValueError("the headers are too large")  # which uvicorn answers with 400
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.cycle.response_complete:  # a body that comes after its refusal has stopped uvicorn's idle timer
            self._arrival.cancel()
        super().on_message_complete()
