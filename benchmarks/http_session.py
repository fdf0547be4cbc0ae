"""A small client for one named session over plain HTTP."""

import http.client
import json
import secrets
import time
from collections.abc import Iterable
from typing import Any, Self

from jupyter_server import Address

_PAUSE_SECONDS = 2


class Refused(Exception):
    """Its argument is the error's `reason`."""


class Connection(http.client.HTTPConnection):
    """Connects anew after a pause, as http.client does not see the server drop an idle connection."""

    def __init__(self, address: Address) -> None:
        super().__init__("127.0.0.1", address.port)
        self._last_used = 0.0

    def request(self, *arguments: Any, **options: Any) -> None:
        if time.monotonic() > self._last_used + _PAUSE_SECONDS:
            self.close()
        self._last_used = time.monotonic()
        super().request(*arguments, **options)


class HttpSession:
    """As plain a client as `Kernel` is, so the two are timed alike. A `with` block deletes the session."""

    def __init__(self, address: Address, name: str | None = None, uses_keys: bool = False) -> None:
        self._connection = Connection(address)
        self._path = f"/v1/sessions/{name or secrets.token_hex(8)}"
        self._uses_keys = uses_keys
        self._headers = {
            "Authorization": f"Bearer {address.token}",
            "Content-Type": "application/json",
        }

    def run(self, code: str) -> str:
        """Returns what it printed, and its value."""
        result = self.call(code, secrets.token_hex(8) if self._uses_keys else None)
        return result["stdout"] + (result["value"] or "")

    def call(self, code: str, key: str | None = None) -> dict[str, Any]:
        headers = {"Idempotency-Key": key} if key else {}
        return json.load(self.send("POST", "/python", json.dumps({"code": code}).encode(), headers))

    def send(
        self,
        method: str,
        path: str,
        body: Iterable[bytes] | bytes = b"",
        headers: dict[str, str] | None = None,
    ) -> http.client.HTTPResponse:
        """Returns the response, unread. Raises Refused."""
        try:
            self._connection.request(method, self._path + path, body, self._headers | (headers or {}))
            response = self._connection.getresponse()
        except OSError:
            self._connection.close()  # so that the next request connects anew
            raise
        if response.status >= 400:
            raise Refused(json.load(response)["reason"])
        return response

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.send("DELETE", "").read()
        self._connection.close()
