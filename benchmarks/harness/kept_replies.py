"""Keeps the embedded model's replies, so that a set-up pays only for the requests that no other has made."""

import contextlib
import hashlib
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from sandbox.agent.models.local.chat import ChatLocal


class KeptReplies:
    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        self._database.execute("CREATE TABLE IF NOT EXISTS replies (request TEXT PRIMARY KEY, chunks BLOB)")

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Serves one attempt at a task. A request that it repeats is drawn again, as in a later try."""
        stream = ChatLocal._stream
        asked: Counter[str] = Counter()

        def kept(model: ChatLocal, messages: list[Any], stop: Any = None, **options: Any) -> Iterator[Any]:
            texts = [(message.type, message.text) for message in messages]
            digest = hashlib.sha256(repr((texts, stop, options.get("temperature"))).encode()).hexdigest()
            asked[digest] += 1
            request = f"{digest}-{asked[digest]}"
            found = self._database.execute(
                "SELECT chunks FROM replies WHERE request = ?", [request]
            ).fetchone()
            chunks = found[0] if found else pickle.dumps(list(stream(model, messages, stop, **options)))
            self._database.execute("INSERT OR IGNORE INTO replies VALUES (?, ?)", [request, chunks])
            yield from pickle.loads(chunks)

        with mock.patch.object(ChatLocal, "_stream", kept):
            yield
