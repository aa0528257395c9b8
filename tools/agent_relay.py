"""Passes an agent's requests from its sandbox to the server under test, and records them."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

CONVERSATION_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
HOP_HEADERS = ("host", "connection", "transfer-encoding", "accept-encoding")


class Relay(ThreadingHTTPServer):
    """To a launcher, any server looks like a Dewar with one model. So every server meets the same agent set-up."""

    def __init__(self, url: str, model: dict[str, Any], most_turns: int) -> None:
        super().__init__(("", 0), Handler, bind_and_activate=False)
        self.target, self.model, self.most_turns = urlsplit(url), model, most_turns
        self.turns: list[dict[str, Any]] = []
        self.connections: list[socket.socket] = []

    def listen(self, listener: socket.socket) -> None:
        self.socket.close()
        self.socket = listener.dup()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self) -> None:
        """The server must not go on with a reply that the agent has left."""
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Handler(BaseHTTPRequestHandler):
    server: Relay

    def log_message(self, *_arguments: Any) -> None:
        pass

    def version_string(self) -> str:
        return "dewar"

    def answer(self, status: int, body: Any) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self) -> None:
        if self.path == "/v1/models":
            self.answer(200, {"data": [self.server.model]})
        else:
            self.forward(None)

    def do_POST(self) -> None:
        body, route = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path).path
        if route not in CONVERSATION_ROUTES:
            self.forward(body)
        elif len(self.server.turns) >= self.server.most_turns:
            self.answer(400, {"error": {"type": "invalid_request_error", "message": "the task has used up its turns"}})
        else:
            turn, began = {"route": route, "request": json.loads(body)}, time.monotonic()
            self.server.turns.append(turn)
            reply = self.forward(body)
            counts = re.findall(r'"(?:completion|output)_tokens": ?(\d+)', reply)
            turn |= {"reply_tokens": int(counts[-1]) if counts else None, "seconds": time.monotonic() - began}
            turn["reply"] = reply

    def forward(self, body: bytes | None) -> str:
        """Returns as much of the answer as the agent stayed for."""
        target, received = self.server.target, b""
        connect = http.client.HTTPSConnection if target.scheme == "https" else http.client.HTTPConnection
        headers = {name: value for name, value in self.headers.items() if name.lower() not in HOP_HEADERS}
        with (
            contextlib.closing(connect(target.netloc)) as connection,
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request(self.command, target.path + self.path, body, headers)
            self.server.connections.append(connection.sock)
            with connection.getresponse() as response:
                self.send_response(response.status)
                self.send_header("Content-Type", response.getheader("Content-Type", "text/plain"))
                self.end_headers()
                while piece := response.read1():
                    received += piece
                    self.wfile.write(piece)
        return received.decode(errors="replace")
