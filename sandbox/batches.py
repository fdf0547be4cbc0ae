"""Works through a batch on several threads, with a progress bar."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from .box import Sandbox
from .errors import SandboxClosed

Item = TypeVar("Item")
Value = TypeVar("Value")


def run_all(
    work: Callable[[Item], Value],
    items: Sequence[Item],
    workers: int,
    title: str | None,
    cancel: threading.Event,
) -> list[Value]:
    """Returns the values in order. An error sets `cancel`. With a `title`, a terminal shows a bar."""
    from concurrent.futures import ThreadPoolExecutor

    def run(item: Item) -> Value:
        if cancel.is_set():
            raise SandboxClosed("The batch was stopped.")
        value = work(item)
        advance()
        return value

    with _progress_bar(title, len(items)) as advance, ThreadPoolExecutor(workers) as threads:
        try:
            return list(threads.map(run, items))
        finally:
            cancel.set()


@contextlib.contextmanager
def closing_behind(workers: int) -> Iterator[Callable[[Sandbox], None]]:
    """Yields a function that closes a sandbox on another thread. All are closed when the block ends.

    Closing is mostly a wait for the kernel or the engine, during which the next item can run.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

    room = threading.Semaphore(workers)  # or finished sandboxes could pile up, with their memory
    closings: list[Future[None]] = []

    def close(box: Sandbox) -> None:
        room.acquire()
        closings.append(closing := threads.submit(box.close))
        closing.add_done_callback(lambda _: room.release())

    with ThreadPoolExecutor(workers, "sandcell-close") as threads:
        yield close
    for closing in closings:
        closing.result()


async def on_a_thread(work: Callable[[threading.Event], Value]) -> Value:
    """Awaits `work`, and sets the event that it was given if the caller is cancelled."""
    import asyncio

    cancel = threading.Event()
    try:
        return await asyncio.to_thread(work, cancel)
    finally:
        cancel.set()


@contextlib.contextmanager
def _progress_bar(title: str | None, total: int) -> Iterator[Callable[[], None]]:
    if not title:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)
