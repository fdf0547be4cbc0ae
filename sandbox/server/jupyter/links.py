"""Keeps copies of the files that cells write, at addresses that need no token and cannot be guessed.

Open WebUI deletes its kernel as soon as a cell has run, and reads only the cell's text and pictures. Its
user's browser has no token. So the file must outlast the kernel, and the link must be enough to get it.
"""

import asyncio
import contextlib
import hashlib
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from ...box import Sandbox
from ..guard import LINKS_PATH, OWNER
from ..http.errors import NoSuchFile
from ..http.transfers import attachment, quoted_name
from ..manager import Manager
from ..session import ServerSession
from ..workers import in_thread

_LEAST_CHARGE = 64 << 10  # for each file, which bounds their number
_SWEEP_SECONDS = 60


class _Link(NamedTuple):
    owner: str
    kernel: str
    path: str
    charge: int
    expires: float


class FileLinks:
    """The links of all tokens. Each token's may hold `--disk-mb`, and its oldest go to make room.

    `url` is the server's address, as a browser reaches it.
    """

    def __init__(self, manager: Manager, url: str) -> None:
        self._manager = manager
        self._url = url
        self._folder = manager.store.folder / "links"
        self._room = manager.limits.disk_mb << 20
        self._max_bytes = min(manager.quotas.request_bytes, self._room)
        self._lock = threading.Lock()
        self._links: dict[Path, _Link] = {}  # by the copy's path, the oldest first
        self._used = Counter[str]()
        manager.on_revoke.append(lambda owner: self._drop_where(lambda link: link.owner == owner))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        shutil.rmtree(self._folder, ignore_errors=True)  # what a killed server left
        self._folder.mkdir(0o700, exist_ok=True)
        sweeping = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            sweeping.cancel()
            shutil.rmtree(self._folder, ignore_errors=True)

    def add(self, kernel: ServerSession, box: Sandbox, path: str) -> str:
        """Copies a file out, on a worker thread, and returns its link. Raises OSError or ValueError."""
        with box.core.rules.audit.record_transfer(box.backend, "download", [path]):
            data = box.read_file(path, head=self._max_bytes + 1)
            if len(data) > self._max_bytes:
                raise ValueError(f"It is larger than {self._max_bytes >> 20} MB")
        key = secrets.token_hex(16)
        copy = self._copy_of(key)
        expires = time.time() + self._manager.quotas.keep_hours * 3600
        link = _Link(kernel.owner, kernel.id, path, max(len(data), _LEAST_CHARGE), expires)
        try:
            copy.write_bytes(data)
            with self._lock:
                self._manager.check_token(link.owner)
                while self._used[link.owner] + link.charge > self._room:
                    self._drop(next(each for each, old in self._links.items() if old.owner == link.owner))
                self._links[copy] = link
                self._used[link.owner] += link.charge
        except BaseException:
            copy.unlink(missing_ok=True)
            raise
        return f"{self._url}{LINKS_PATH}{key}/{quoted_name(path)}"

    async def follow(self, request: Request) -> Response:
        copy = self._copy_of(request.path_params["key"])
        if (link := self._links.get(copy)) and time.time() < link.expires:
            request.scope[OWNER] = link.owner  # so that revoking its token ends the download
            await in_thread(self._manager.factory.record_act, "link", link.path, link.owner, link.kernel)
            with contextlib.suppress(FileNotFoundError):
                return attachment(copy.open("rb"), link.path)
        raise NoSuchFile("The link is wrong, or its file is no longer kept. Run the code again.")

    def _copy_of(self, key: str) -> Path:
        """Names a copy by its key's hash, so that neither the folder nor a lookup's time reveals a key."""
        return self._folder / hashlib.sha256(key.encode(errors="replace")).hexdigest()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await in_thread(self._drop_where, lambda link: time.time() >= link.expires)

    def _drop_where(self, is_due: Callable[[_Link], bool]) -> None:
        with self._lock:
            for copy in [copy for copy, link in self._links.items() if is_due(link)]:
                self._drop(copy)

    def _drop(self, copy: Path) -> None:
        link = self._links.pop(copy)
        self._used[link.owner] -= link.charge
        with contextlib.suppress(OSError):  # the link is dead all the same
            copy.unlink()
