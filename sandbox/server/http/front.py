"""Takes the requests that are this front's, and passes those whose path is sound to its routes."""

import asyncio
from typing import Any
from urllib.parse import unquote_to_bytes

from starlette.datastructures import MutableHeaders
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..guard import RUN_CODE_PATH, response_to
from ..manager import Manager
from ..refusals import RequestRefused
from ..workers import in_thread
from .transfers import INERT_HEADERS

_PATHS = ("/openapi.json", RUN_CODE_PATH, "/api/contents")
_PREFIXES = ("/v1/", "/api/contents/", "/files/")


def routes(manager: Manager) -> list[BaseRoute]:
    return [_HttpFront(manager)]


class _HttpFront(BaseRoute):
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._app: ASGIApp | None = None
        self._loading = asyncio.Lock()

    def matches(self, scope: Scope) -> tuple[Match, dict[str, Any]]:
        is_ours = scope["path"].startswith(_PREFIXES) or scope["path"] in _PATHS
        return Match.FULL if is_ours and scope["type"] == "http" else Match.NONE, {}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(INERT_HEADERS)
            await send(message)

        try:
            _check_path(scope["raw_path"])
        except RequestRefused as refusal:
            return await response_to(refusal)(scope, receive, send_with_headers)
        async with self._loading:
            app = self._app = self._app or await in_thread(self._load)
        await app(scope, receive, send_with_headers)

    def _load(self) -> ASGIApp:
        from .api import create_api  # FastAPI is slow to import, and many servers never need it

        return create_api(self._manager)


def _check_path(raw_path: bytes) -> None:
    """Raises RequestRefused for a path that the router would take for another one."""
    segments = [unquote_to_bytes(segment) for segment in raw_path.split(b"/")]
    # An app that escapes its user's name "ann/files/a" must not reach a file of ann's.
    names = segments[: 5 if segments[4:5] == [b"files"] else None]
    if segments[1] == b"files" or segments[1:3] == [b"api", b"contents"]:  # the rest is a file's path
        names = []
    if any(b"/" in name for name in names):
        raise RequestRefused("Only a file's path may hold an escaped slash.")
    try:
        path = b"/".join(segments).decode()
    except UnicodeDecodeError:
        raise RequestRefused("The address must be UTF-8.") from None
    if "\n" in path or "\0" in path:
        raise RequestRefused("The address cannot hold a newline or a NUL character.")
