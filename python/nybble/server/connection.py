"""What uvicorn's connections lack: limits that apply before a key has been seen, and declining an upgrade."""

import asyncio
import socket

import httptools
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
        self._unset_keepalive_if_required()
        try:
            self._parse(memoryview(data))
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        if self._head_bytes > _LARGEST_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than the limit of {_LARGEST_HEAD >> 10} KiB.")

    def _parse(self, data: memoryview) -> None:
        """Java's client and `curl --http2` offer to upgrade to HTTP/2, and the parser then skips the request's body.

        So such a request counts for nothing, and a new parser reads it again without the offer.
        """
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                data = data[offer.args[0] :]
            start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
            self.parser.feed_data(b"\r\n".join([start, *headers, b"\r\n"]))

    def on_message_begin(self) -> None:
        self._arrival.cancel()
        self._arrival = self.loop.call_later(_PATIENCE, self.transport.abort)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > _LARGEST_HEAD:
            raise ValueError("the headers are too large")  # which uvicorn answers with 400
        if self.parser.get_method() == b"CONNECT":  # an upgrade by itself
            raise ValueError("this is no proxy")
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if self.parser.should_upgrade():
            return
        if not self.cycle.response_complete:  # a body that comes after its refusal has stopped uvicorn's idle timer
            self._arrival.cancel()
        super().on_message_complete()
