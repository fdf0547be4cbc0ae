"""Imports LangChain and loads the model, which takes a second or more, while the sandbox starts."""

import contextlib
import gc
import importlib
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import TYPE_CHECKING

from ..models import is_embedded, load_model
from ..models.errors import ModelError
from ..sessions.background import in_background
from .report import CommandError, note

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

# Two threads that enter one package can deadlock, so what the sandbox's side also needs comes before:
# the briefing brings pydantic, and the HTTP library of Docker's SDK.
_SHARED = "..prompting.briefing"
# In pieces, so that a mistake in the flags waits for one of them only.
_REST = "langchain_core.language_models.base", "langgraph.graph", ".conversation"


@contextlib.contextmanager
def loading_model(arguments: Namespace) -> Iterator[Callable[[], "BaseChatModel"]]:
    """Gives a function that waits for the model. Until it has returned, import nothing of LangChain's."""
    is_over = threading.Event()
    thresholds = gc.get_threshold()
    interval = sys.getswitchinterval()

    def load_early() -> "BaseChatModel | None":
        sys.setswitchinterval(0.0005)  # or each system call of the sandbox's start would wait 5 ms for us
        try:
            for name in _REST:
                if not is_over.is_set():
                    importlib.import_module(name, __package__)
            # The embedded one may take a long download, which Ctrl-C must be able to stop.
            is_slow = is_embedded(arguments.model, arguments.base_url, arguments.api_key)
            return None if is_over.is_set() or is_slow else _load(arguments)
        finally:
            sys.setswitchinterval(interval)

    def model() -> "BaseChatModel":
        try:
            return early.result() or _load(arguments)
        except ModelError as error:
            raise CommandError(error) from error

    # The imports make a million objects and no garbage, and Python would look through them again and again.
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        importlib.import_module(_SHARED, __package__)
        early = in_background(load_early)
        try:
            yield model
        finally:
            is_over.set()
            wait([early])
    finally:
        gc.set_threshold(*thresholds)


def _load(arguments: Namespace) -> "BaseChatModel":
    return load_model(
        arguments.model,
        base_url=arguments.base_url,
        api_key=arguments.api_key,
        extra_body=arguments.extra_body,
        notify=note,
    )
