"""Talk to an OpenEnv server: its schema over HTTP, and a WebSocket for each session."""

import asyncio
import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import httpx2

from afterword.chat.messages import Json
from afterword.errors import UsageError

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

MOST_SESSIONS = 64
QUEUE_SECONDS = 600.0  # for which a session waits while other clients fill the server
_RETRY_SECONDS = 0.1
_CLOSING_SECONDS = 5.0
_MOST_BYTES = 16 * 2**20  # of one message


class ServerError(Exception):
    """An error that the server reported."""

    def __init__(self, data: Json) -> None:
        details = "".join(f" {x.get('loc')}: {x.get('msg')}" for x in data.get("errors", ()))
        super().__init__(f"{data.get('code')}: {data.get('message')}{details}")
        self.is_full = data.get("code") == "CAPACITY_REACHED"
        self.is_in_session = data.get("code") in ("EXECUTION_ERROR", "VALIDATION_ERROR")
        self.capacity: int | None = data.get("max_sessions")


class Session:
    """One instance of the server's environment, which lives as long as the connection."""

    def __init__(self, socket: "ClientConnection") -> None:
        self._socket = socket

    async def ask(self, kind: str, data: Json | None = None) -> Json:
        from websockets import ConnectionClosed

        message: Json = {"type": kind} if data is None else {"type": kind, "data": data}
        with suppress(ConnectionClosed):  # a full server has already said why it closed
            await self._socket.send(json.dumps(message, default=str))
        try:
            answer = json.loads(await self._socket.recv())
        except ConnectionClosed as error:
            raise ConnectionError(f"the server closed the session ({error})") from None
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return answer["data"]

    async def close(self) -> None:
        """End the session. The server hangs up once it has made room for another."""
        from websockets import ConnectionClosed

        try:
            with suppress(ConnectionClosed, TimeoutError):
                await self._socket.send('{"type": "close"}')
                await asyncio.wait_for(self._socket.wait_closed(), _CLOSING_SECONDS)
        finally:
            self._socket.transport.abort()


class Server:
    """A server's address, and the schema of its actions."""

    def __init__(self, url: str, seconds: float) -> None:
        try:
            import websockets  # noqa: F401
        except ImportError:
            raise UsageError("OpenEnv needs an extra: pip install 'afterword[openenv]'") from None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("Give an OpenEnv server as openenv:http://HOST:PORT, or with https.")
        if "@" in parts.netloc or parts.query:
            raise UsageError("An OpenEnv URL is stored, so it cannot have a password or a query.")
        self.url, self.seconds = url.rstrip("/"), seconds
        self._is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")  # so, no proxy
        self._down_since: float | None = None
        try:
            answer = httpx2.get(f"{self.url}/schema", timeout=seconds, trust_env=not self._is_local)
            self.action_schema: Json = answer.raise_for_status().json()["action"]
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"No OpenEnv server answers at {self.url}/schema ({error}). Start it first."
            ) from None

    async def capacity(self) -> int:
        """Find how many sessions it takes. It tells that only to a client that it turns away."""
        sessions: list[Session] = []
        try:
            while len(sessions) < MOST_SESSIONS:
                sessions.append(await self._connect())
        except ServerError as error:
            if not error.is_full:
                raise
            return min(error.capacity or max(len(sessions), 1), MOST_SESSIONS)
        finally:
            await asyncio.gather(*(session.close() for session in sessions))
        return MOST_SESSIONS

    async def open(self) -> Session:
        """Begin a session. Wait while the server is full, or for `seconds` after it goes down."""
        deadline = time.monotonic() + QUEUE_SECONDS
        while True:
            try:
                session = await self._connect()
            except ServerError as error:
                self._down_since = None
                if not error.is_full or time.monotonic() > deadline:
                    raise
            except OSError:
                self._down_since = self._down_since or time.monotonic()
                if time.monotonic() > self._down_since + self.seconds:
                    raise
            else:
                self._down_since = None
                return session
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self) -> Session:
        from websockets import InvalidHandshake
        from websockets.asyncio.client import connect

        try:
            socket = await connect(
                f"ws{self.url.removeprefix('http')}/ws",
                proxy=None if self._is_local else True,
                open_timeout=self.seconds,
                ping_interval=None,  # an environment that computes may not answer one
                max_size=_MOST_BYTES,
            )
        except InvalidHandshake as error:  # as from a proxy, while the server restarts
            raise ConnectionError(str(error)) from None
        session = Session(socket)
        try:
            await asyncio.wait_for(session.ask("state"), self.seconds)  # a full server refuses
        except BaseException as error:
            # An environment need not have a state before its reset.
            if isinstance(error, ServerError) and error.is_in_session:
                return session
            await session.close()
            raise
        return session
