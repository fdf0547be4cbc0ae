"""The last part of crowd.py: the server gets `kill -9` while pairs of workers share its named sessions.

One of each pair uses plain HTTP with idempotency keys, and the other `Sandbox(url=, name=)`. Each call adds a
word of its own to its session's list, so the list shows every call that ran twice, elsewhere or not at all.
"""

import ast
import http.client
import os
import secrets
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from http_session import HttpSession, Refused
from jupyter_server import Address, sandcell_server

from sandbox import Sandbox

CALLS_A_WORKER = 20
COLUMNS = ("right", "crossed", "ran twice", "lost unsaid", "lost and said", "cut short")
_PATIENCE_SECONDS = 120


class Pair:
    """Two workers' account of the session that they share. `progress` is released after each call."""

    def __init__(self, server: Address, progress: threading.Semaphore) -> None:
        self._name = secrets.token_hex(8)
        self._progress = progress
        self._http = HttpSession(server, self._name)
        self._box = Sandbox(url=f"http://127.0.0.1:{server.port}", token=server.token, name=self._name)
        self._box.python(f"name, words = {self._name!r}, []")
        self._box.flush()
        self._results: dict[str, dict[str, Any] | None] = {}  # by word; None if the reply is gone

    def work(self, over_http: bool) -> None:
        for _ in range(CALLS_A_WORKER):
            word = secrets.token_hex(8)
            code = f"import time; time.sleep(0.01); words.append({word!r}); name, words[-1]"
            self._results[word] = self._retried(code, word) if over_http else self._box.python(code).to_dict()
            self._progress.release()

    def verdict(self) -> Counter[str]:
        with self._box:
            last = self._box.python("words").to_dict()
            self._box.delete()
        words = Counter(ast.literal_eval(last["value"]))
        was_told = any(result and result["state"] == "lost" for result in [*self._results.values(), last])
        tally = Counter(crossed=len(words.keys() - self._results.keys()))
        for word, result in self._results.items():
            if words[word] > 1:
                tally["ran twice"] += 1
            elif not result or result["status"] == "crashed":
                tally["cut short"] += 1
            elif result["value"] != repr((self._name, word)):
                tally["crossed"] += 1
            elif not words[word]:
                tally["lost and said" if was_told else "lost unsaid"] += 1
            else:
                tally["right"] += 1
        return tally

    def _retried(self, code: str, key: str) -> dict[str, Any] | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                return self._http.call(code, key)
            except (OSError, http.client.HTTPException):
                time.sleep(0.25)
            except Refused as refusal:
                if refusal.args != ("already_ran",):
                    raise
                return None
        raise TimeoutError("the server has not come back")


def kill_midway(backend: str, clients: int) -> bool:
    """Returns whether no call ran twice, ran in another's session or was lost with nothing said."""
    progress = threading.Semaphore(0)
    with tempfile.TemporaryDirectory() as store, ThreadPoolExecutor(clients) as threads:
        with sandcell_server(backend, "--store", store) as server:
            pairs = list(threads.map(lambda _: Pair(server, progress), range(clients // 2)))
            work = [threads.submit(pair.work, over_http) for pair in pairs for over_http in (True, False)]
            for _ in range(len(work) * CALLS_A_WORKER // 2):
                if not progress.acquire(timeout=_PATIENCE_SECONDS):
                    raise TimeoutError("the workers have stopped")
            os.kill(server.pid, signal.SIGKILL)
        with sandcell_server(backend, "--store", store, at=server):
            for each in work:
                each.result()
            tally = sum((pair.verdict() for pair in pairs), Counter[str]())
    print(
        f"\n### {len(work)} workers on {len(pairs)} named sessions, with `kill -9` of the server half way\n"
    )
    print("| " + " | ".join(COLUMNS) + " |\n" + "| --- " * len(COLUMNS) + "|")
    print("| " + " | ".join(str(tally[column]) for column in COLUMNS) + " |")
    return not (tally["crossed"] or tally["ran twice"] or tally["lost unsaid"])
