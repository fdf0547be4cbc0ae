"""Checks every request's Host, Origin, token and size before a front sees it."""

import asyncio
import base64
import contextlib
import ipaddress
from collections.abc import Callable, Collection
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes, urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..backends.remote import overview
from .metrics import Metrics
from .refusals import AccessForbidden, RequestRefused, RequestTooLarge, TooSlow, Unauthorized
from .tokens import Tokens

HEALTH_PATH = "/healthz"
METRICS_PATH = "/metrics"
RUN_CODE_PATH = "/run_code"
LINKS_PATH = "/links/"
OWNER = "sandcell.owner"
_BODY_SECONDS = 60
# The first parts of the paths whose clients may have no way to send a header: Jupyter's, and verl.
_TOKEN_IN_ADDRESS = ("api", "files", "run_code")


def owner_of(scope: Scope) -> str:
    """Returns the name of the token that the request came with."""
    return str(scope[OWNER])


def response_to(refusal: RequestRefused) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(refusal, Unauthorized) else {}
    return JSONResponse({"message": str(refusal), "reason": refusal.reason}, refusal.status, headers)


@dataclass(frozen=True)
class AccessRules:
    """The tokens, host names and origins that the server accepts."""

    tokens: Tokens
    hosts: Collection[str] = ()  # names beside localhost, in lower case
    origins: Collection[str] = ()
    any_address: bool = False  # as a Host; otherwise only loopback's
    links_url: str | None = None  # with one, cells' files get links that need no token

    def check_host(self, host: str) -> None:
        """Raises AccessForbidden unless the Host header names this server.

        A web page can point a name of its own at this machine, but the browser then sends that name.
        """
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name == "localhost" or name in self.hosts:
                return
            if ipaddress.ip_address(name).is_loopback or self.any_address:
                return
        except ValueError:
            pass
        raise AccessForbidden("The server does not go by this Host. Start it with --allow-host NAME.")

    def check_origin(self, origin: str, host: str) -> None:
        """Raises AccessForbidden unless the origin is an allowed one, or the server itself.

        Some clients that are not browsers send the server's own address. No page is served from there.
        """
        if origin not in (f"http://{host}", f"https://{host}", *self.origins):
            raise AccessForbidden(
                "Web pages may not use the server. To let one, start it with --allow-origin URL."
            )


class RequestGuard:
    """ASGI middleware that refuses a request which fails a check.

    CORS comes after the Host and the Origin and before the token, which a browser's preflight lacks.
    """

    def __init__(
        self,
        app: ASGIApp,
        access: AccessRules,
        max_bytes: int,
        metrics: Metrics,
        check_room: Callable[[], None],
    ) -> None:
        self._app = app
        self._access = access
        self._max_bytes = max_bytes
        self._metrics = metrics
        self._check_room = check_room
        self._with_cors = CORSMiddleware(
            self._admit,
            allow_origins=access.origins,
            allow_methods=["GET", "POST", "PUT", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[
                "Mcp-Session-Id",
                "Location",
                "WWW-Authenticate",
                "Content-Disposition",
                "Idempotent-Replayed",
            ],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        host = ",".join(_headers(scope, b"host")).lower()
        origins = [origin.lower() for origin in _headers(scope, b"origin")]
        try:
            self._access.check_host(host)
            for origin in origins:
                self._access.check_origin(origin, host)
        except RequestRefused as refusal:
            _take_token(scope)
            return await self._refuse(refusal, scope, receive, send)
        is_a_page = any(origin in self._access.origins for origin in origins)
        await (self._with_cors if is_a_page else self._admit)(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = _take_token(scope)
        try:
            if self._access.links_url and _is_link(scope):
                self._check_room()
            elif scope["path"] != HEALTH_PATH:
                if (name := self._access.tokens.name_of(token)) is None:
                    raise Unauthorized("The token is missing or wrong.")
                scope[OWNER] = name
                # These are brief, and are needed most when the server is full.
                is_operating = scope["path"].startswith(overview.PATH) and self._access.tokens.is_admin(name)
                if scope.get("method") != "DELETE" and scope["path"] != METRICS_PATH and not is_operating:
                    self._check_room()
                if scope["type"] == "http" and not _is_upload(scope):
                    receive = await self._with_whole_body(scope, receive)
        except RequestRefused as refusal:
            return await self._refuse(refusal, scope, receive, send)
        await self._app(scope, receive, send)

    async def _refuse(self, refusal: RequestRefused, scope: Scope, receive: Receive, send: Send) -> None:
        self._metrics.count_refusal(scope.get(OWNER, ""), refusal)
        response = response_to(refusal)
        if scope["type"] == "http":
            response.headers["Connection"] = "close"  # or the rest of its body would be read
        await response(scope, receive, send)

    async def _with_whole_body(self, scope: Scope, receive: Receive) -> Receive:
        """Reads the whole body, so that no front begins a request that turns out too large or too slow."""
        too_large = RequestTooLarge(f"A request may hold {self._max_bytes >> 20} MB (--request-mb).")
        if any(int(length) > self._max_bytes for length in _headers(scope, b"content-length")):
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    if len(body) > self._max_bytes:
                        raise too_large
                    if not message.get("more_body"):
                        message = {"type": "http.request", "body": bytes(body)}
                        break
        except TimeoutError:
            raise TooSlow(f"The request did not arrive within {_BODY_SECONDS} s.") from None
        unread = [message]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


def _is_link(scope: Scope) -> bool:
    return bool(scope.get("method") == "GET" and scope["path"].startswith(LINKS_PATH))


def _is_upload(scope: Scope) -> bool:
    """Whether it is a file for the HTTP front, which limits its size and time as the pieces come."""
    return bool(scope["method"] == "PUT" and scope["path"].startswith("/v1/sessions/"))


def _headers(scope: Scope, name: bytes) -> list[str]:
    return [value.decode("latin-1") for key, value in scope["headers"] if key == name]


def _take_token(scope: Scope) -> bytes:
    """Returns the request's token and removes it from the request, so that nothing else can log it."""
    token = b""
    others = []
    for pair in scope["query_string"].split(b"&"):
        if not pair.startswith(b"token="):
            others.append(pair)
        elif scope["path"].partition("/")[2].partition("/")[0] in _TOKEN_IN_ADDRESS:
            token = unquote_to_bytes(pair.removeprefix(b"token="))
    for header in _headers(scope, b"authorization"):
        scheme, _, rest = header.partition(" ")
        if scheme.lower() in ("bearer", "token") and rest.strip():
            token = rest.strip().encode("latin-1")
        elif scheme.lower() == "basic" and scope["path"] == RUN_CODE_PATH:  # from http://name:TOKEN@host
            with contextlib.suppress(ValueError):
                token = base64.b64decode(rest).partition(b":")[2]
    scope["query_string"] = b"&".join(others)
    scope["headers"] = [(key, value) for key, value in scope["headers"] if key != b"authorization"]
    return token
