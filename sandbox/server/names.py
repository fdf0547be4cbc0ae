"""What a session may be called. A token's named sessions are the same ones at every front."""

import re

from .refusals import RequestRefused

NAMED = "named"  # their kind
KERNEL = "jupyter"  # the kind of a Jupyter kernel's session, whose files the HTTP front serves
MCP = "mcp"  # the kind of an MCP client's own session
PATTERN = r"[A-Za-z0-9_.-]{1,64}"


def check_name(name: str) -> None:
    """Raises RequestRefused unless a session may have this name."""
    if not re.fullmatch(PATTERN, name):
        raise RequestRefused("A sandbox's name has 1 to 64 letters, digits, dots, dashes or underscores.")
