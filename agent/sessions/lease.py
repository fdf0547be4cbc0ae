"""Obtains a sandbox from the caller, a pool or options, and decides who closes it."""

import threading
from typing import Self, Unpack, cast

from sandbox import Pool, Sandbox, SandboxClosed, SandboxOptions, forks
from sandbox.options import reusable


class Lease:
    """The use of one sandbox: the caller's, or one from a pool or from options, started when first needed.

    Closing the lease closes the sandbox, unless it is the caller's.

    Raises:
        TypeError: an option is not one of `Sandbox`'s.
        ValueError: more than one source is given, so that one would have no effect.
    """

    def __init__(
        self, sandbox: Sandbox | None = None, pool: Pool | None = None, /, **options: Unpack[SandboxOptions]
    ) -> None:
        if unknown := options.keys() - SandboxOptions.__annotations__.keys():
            raise TypeError(f"Got an unexpected keyword argument {min(unknown)!r}.")
        given = [name for name, source in (("sandbox", sandbox), ("pool", pool)) if source is not None]
        given += sorted(options)[:1]
        if len(given) > 1:
            raise ValueError(f"Give only one of {given[0]}= and {given[1]}=: each says which sandbox to use.")
        self.box = sandbox
        self.borrowed = sandbox is not None
        self._pool = pool
        # Copies, so that a list which is filled anew for another agent gives this one nothing more.
        copies = {name: v.copy() if isinstance(v, list | set | dict) else v for name, v in options.items()}
        self.options = reusable(cast(SandboxOptions, copies))
        self._closed = False
        self._starting = threading.Lock()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        self._starting = threading.Lock()

    @property
    def is_usable(self) -> bool:
        """Says whether the lease can be used. If someone else has closed its sandbox, `renew` helps."""
        return self.borrowed or self.box is None or not self.box.closed

    @property
    def is_needed_by_pool(self) -> bool:
        """Says whether our sandbox takes a place in a pool that has no other to give."""
        return self._pool is not None and self._pool.is_exhausted

    def renew(self, successor: Sandbox | None = None) -> None:
        """Closes our own sandbox. `successor` takes its place, or else the next `open` starts one."""
        box = self.box
        self.box = successor
        if box:
            if (packages := box.core.options["packages"]) and not (self.borrowed or self._pool):
                self.options["packages"] = packages  # with those that were installed since it started
            box.close()

    def another(self) -> "Lease":
        """Makes a new lease from the same source."""
        return Lease(self.box if self.borrowed else None, self._pool, **self.options)

    def open(self) -> Sandbox:
        """Returns the sandbox, started if need be. Raises SandboxError if it cannot start or was closed."""
        if self.box is not None:
            return self.box
        with self._starting:
            if self.box is None and not self._closed:
                self.box = Sandbox(**self.options) if self._pool is None else self._pool.take()
                if self._closed:  # meanwhile
                    self.box.close()
        if self.box is None:
            raise SandboxClosed("The sandbox is closed.")
        return self.box

    async def aopen(self) -> Sandbox:
        import asyncio

        from .background import in_background

        # Waiting for a pool on the loop's executor would starve the runs that are to give sandboxes back.
        if self.box is None:
            await asyncio.wrap_future(in_background(self.open))
        return self.open()

    def close(self) -> None:
        """Closes the sandbox, unless it is the caller's. One that is still starting closes when it is up."""
        self._closed = True
        if self.box and not self.borrowed:
            self.box.close()

    def __enter__(self) -> Sandbox:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()


class Leaseholder:
    """Gives a public class that has a `_lease` its `close` and its `with` block."""

    _lease: Lease

    def close(self) -> None:
        """Closes the sandbox, unless it is the caller's. Otherwise that happens when the process ends."""
        self._lease.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
