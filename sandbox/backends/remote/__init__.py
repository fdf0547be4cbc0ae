"""The backend whose guest runs at a `sandcell serve`. It needs nothing of Linux."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .address import Address

NAME = "remote"


def is_wanted(options: Mapping[str, Any]) -> bool:
    """Whether a sandbox with these options runs at a server."""
    return _is_named(options) or (not options.get("launcher") and bool(os.environ.get("SANDCELL_URL")))


def address_for(**options: Any) -> "Address | None":
    """Returns the server's address, or None for a sandbox that runs at no server.

    Raises:
        TypeError, ValueError: the options do not go together, or the URL or the token is wrong.
    """
    if not is_wanted(options):
        return None
    chosen = [name for name in ("mounts", "image", "runtime", "launcher") if options[name]]
    if options["backend"] not in ("auto", NAME):
        chosen.insert(0, "backend")
    if chosen:
        remedy = "Copy files in with files= (-f)" if chosen[0] == "mounts" else "Leave it out"
        remedy += "." if _is_named(options) else ", or unset SANDCELL_URL to run on this machine."
        raise ValueError(f"A server's client cannot choose the {chosen[0]}. {remedy}")
    from .address import find

    return find(options["url"], options["token"])


def _is_named(options: Mapping[str, Any]) -> bool:
    return (
        options.get("url") is not None or options.get("token") is not None or options.get("backend") == NAME
    )
