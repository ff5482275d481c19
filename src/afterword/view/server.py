"""Serve the page, and answer its questions. It only reads, and no request names a file."""

import hmac
import ipaddress
import json
import logging
import socket
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from afterword._support.json_types import JsonObject
from afterword.errors import UsageError
from afterword.view import answers
from afterword.view.page import page
from afterword.view.query import Query, whole_number
from afterword.view.runs import Runs

log = logging.getLogger(__name__)

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class ViewServer(ThreadingHTTPServer):
    """The server of the view. It listens at once, and answers during `serve_forever`."""

    def __init__(
        self,
        paths: Sequence[str | Path],
        host: str = "127.0.0.1",
        port: int = 0,
        key: str | None = None,
    ) -> None:
        self.is_local, self.key = _is_loopback(host), key
        if not self.is_local and not key:
            raise UsageError(
                f"Other machines can reach the host {host!r}, so it needs a key: give "
                "--api-key, or set AFTERWORD_API_KEY."
            )
        self.runs, self.lock = Runs(paths), threading.Lock()
        self.page = page("Runs").encode()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise UsageError(
                f"Cannot listen on {host}, port {port}: {error}. Give another --port; 0 takes any "
                "that is free."
            ) from None
        name = f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self.server_address[1]}/"

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own would also look the host's name up in DNS

    def server_close(self) -> None:
        super().server_close()
        with self.lock:
            self.runs.close()

    def answer(self, question: str, given: dict[str, str]) -> JsonObject | None:
        """Answer one of the page's questions, or return None if there is no such question."""

        def number(name: str) -> int:
            return whole_number(given.get(name, "0"), name)

        if question == "runs":
            states = [run.state() for run in self.runs.refresh()]
            return {"runs": states, "folders": [str(root) for root in self.runs.roots]}
        if question not in ("overview", "samples", "group", "prompt", "comparison"):
            return None
        run, held_out = self.runs.named(given.get("run", "")), "held_out" in given
        if question == "overview":
            return run.overview()
        if question == "comparison":
            return answers.comparison(run, self.runs.named(given.get("other", "")))
        if question == "samples":
            query = Query(
                held_out=held_out,
                step=number("step") if "step" in given else None,
                descending=given.get("order", "down") == "down",
                **{
                    x: given[x] for x in ("task", "ending", "search", "where", "sort") if x in given
                },
            )
            return answers.samples(run, query, number("page"))
        describe = answers.group if question == "group" else answers.prompt
        return describe(run, held_out, number("step"), number("group"))


class _Handler(BaseHTTPRequestHandler):
    """One request. Only GET is defined, so every other method is refused."""

    server: ViewServer
    timeout = 30

    def do_GET(self) -> None:
        path, _, parameters = self.path.partition("?")
        if self._is_foreign():
            self._send_json(403, {"error": "This page answers only under its own address."})
        elif path == "/":  # it holds nothing of any run
            self._send(200, "text/html; charset=utf-8", self.server.page)
        elif not self._has_key():
            self._send_json(401, {"error": "This view needs its key."})
        else:
            self._send_json(*self._answer(path.removeprefix("/api/"), dict(parse_qsl(parameters))))

    def log_message(self, format: str, *arguments: object) -> None:
        """Keep the terminal quiet: the page keeps asking."""

    def _answer(self, question: str, given: dict[str, str]) -> tuple[int, JsonObject]:
        try:
            with self.server.lock:
                answer = self.server.answer(question, given)
        except UsageError as error:
            return 400, {"error": str(error)}
        except sqlite3.OperationalError as error:
            cure = "Set SQLITE_TMPDIR to a folder with as much room as samples.jsonl takes."
            return 500, {"error": f"The index failed: {error}. {cure}"}
        except Exception as error:  # a log may hold anything, and the other runs should still show
            log.debug("The view could not answer.", exc_info=True)
            return 500, {"error": f"The run could not be read: {error!r:.300}"}
        return (404, {"error": "There is no such page."}) if answer is None else (200, answer)

    def _is_foreign(self) -> bool:
        """Check whether another site sent the request, or pointed its own name at loopback."""
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != host:
            return True
        try:
            return self.server.is_local and not _is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            return True

    def _has_key(self) -> bool:
        if not self.server.key:
            return True
        given = unquote(self.headers.get("Authorization", "").removeprefix("Bearer "))
        return hmac.compare_digest(given.encode(), self.server.key.encode())

    def _send_json(self, status: int, value: JsonObject) -> None:
        self._send(status, "application/json", json.dumps(value).encode())

    def _send(self, status: int, kind: str, body: bytes) -> None:
        with suppress(ConnectionError):  # the page has moved on
            self.send_response(status)
            headers = _HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
