"""What a server tells an operator of its sessions, and the requests that list, interrupt and end them."""

import contextlib
import http.client
import json
import urllib.request
from collections.abc import Iterator
from datetime import datetime
from typing import Literal
from urllib.parse import quote, urlencode

from pydantic import BaseModel, Field

from ...errors import ServerError, ServerUnavailable
from ...text import printable
from .address import Address

PATH = "/v1/admin/sessions"
_SECONDS = 120
_MAX_REPLY = 64 << 20


class CallOverview(BaseModel):
    tool: str
    input: str = Field(description="The start of its code or its command.")
    seconds: float = Field(description="How long it has been running, or waiting.")


class SessionOverview(BaseModel):
    owner: str = Field(description="The name of its token.")
    id: str = Field(description="Its name, if it has one.")
    kind: str = Field(description="`named`, or else its front: `sandbox`, `mcp`, `jupyter` or `run_code`.")
    state: Literal["asleep", "idle", "waiting", "running"] = Field(
        description="`waiting` means that its call waits for one of its token's others to end."
    )
    created: datetime
    last_used: datetime
    age_seconds: float
    cpu_seconds: float = Field(description="The processor time that it has used in all.")
    memory_mb: float | None = Field(description="What it holds now. Null if its sandbox does not say.")
    call: CallOverview | None
    jobs: list[str] = Field(description="The commands of its running jobs.")


class OverviewPage(BaseModel):
    sessions: list[SessionOverview]
    next: str | None = Field(description="The `after` of the next page, or null on the last.")


def list_sessions(address: Address) -> Iterator[SessionOverview]:
    """Yields the sessions that the token may see. Raises ServerError."""
    after: str | None = ""
    while after is not None:
        body = _send(address, "GET", f"{PATH}?{urlencode({'after': after})}")
        try:
            page = OverviewPage.model_validate(json.loads(body))
        except ValueError:
            raise ServerError(f"{address.url} does not answer as a Sandcell server does.") from None
        yield from page.sessions
        after = page.next


def act_on(address: Address, action: Literal["interrupt", "end"], owner: str, id: str) -> None:
    """Interrupts or ends a session. With an empty `owner`, it is the token's own. Raises ServerError."""
    method, ending = ("POST", "/interrupt") if action == "interrupt" else ("DELETE", "")
    _send(address, method, f"{PATH}/{quote(id, safe='')}{ending}?{urlencode({'owner': owner})}")


def _send(address: Address, method: str, path: str) -> bytes:
    opener = urllib.request.OpenerDirector()  # the usual one would follow a redirect, with the token
    opener.add_handler(urllib.request.HTTPSHandler() if address.is_secure else urllib.request.HTTPHandler())
    if address.is_secure and not address.is_loopback:  # without TLS a proxy would see the token
        opener.add_handler(urllib.request.ProxyHandler())
    headers = {"Authorization": f"Bearer {address.token}"}
    request = urllib.request.Request(address.url + path, headers=headers, method=method)
    try:
        with opener.open(request, timeout=_SECONDS) as response:
            body: bytes = response.read(_MAX_REPLY)
    except (OSError, http.client.HTTPException) as error:
        why = _shown(address, str(getattr(error, "reason", error)))
        raise ServerUnavailable(f"Cannot reach a Sandcell server at {address.url}: {why}.") from None
    if response.status in (200, 204):
        return body
    why = "Is that the address of a Sandcell server of this release?"
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        why = str(json.loads(body)["message"])
    raise ServerError(f"{address.url} answered {response.status}. {_shown(address, why)}")


def _shown(address: Address, text: str) -> str:
    return printable(text.replace(f"Bearer {address.token}", "...")[:1000])
