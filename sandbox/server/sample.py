"""Lets a front learn, as the server starts, what all its sandboxes will be like."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ..box import Sandbox
from .manager import Manager

Found = TypeVar("Found")


async def look_at_a_sandbox(manager: Manager, look: Callable[[Sandbox], Found]) -> Found:
    """One that no client has had or will have."""

    def take_and_look() -> Found:
        with manager.supply.take(None, "", lambda status, seconds: None) as box:
            return look(box)

    return await asyncio.to_thread(take_and_look)
