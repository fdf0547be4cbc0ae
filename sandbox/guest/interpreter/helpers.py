"""Runs one of the product's own functions, which arrives as source."""

import os
import sys
from typing import Any

from ...wire import jsontext
from ...wire.blocking import send
from ...wire.frames import MAX_FRAME
from ...wire.messages import LINK_FD, Clip, Finished, RunHelper
from .unpatched import BUILTINS, deep_recursion, unpatched_builtins, without_workspace

_to_json = jsontext.writer()


def run(request: RunHelper) -> Finished:
    """Runs the helper in this process. Its result, as JSON, is the reply's payload."""
    namespace: dict[str, Any] = {"__builtins__": dict(BUILTINS), "__name__": request.name}
    source = f"from __future__ import annotations\n{request.source}"  # their names are not imported
    try:
        with unpatched_builtins(), without_workspace(), deep_recursion():
            exec(compile(source, "<helper>", "exec"), namespace)
            result = _to_json(namespace[request.name](*jsontext.read(request.arguments))).encode()
        if len(result) > MAX_FRAME // 2:
            raise ValueError(f"the result is larger than {MAX_FRAME >> 21} MB")
    except OSError as error:
        return Finished(status="error", errno=error.errno, error=Clip.of(error.strerror or str(error), 200))
    except BaseException as error:
        return Finished(status="error", error=Clip.of(f"{type(error).__name__}: {error}", 500))
    return Finished(payload=result)


def main(request: RunHelper, workspace: str) -> None:
    """Runs the helper in a process of its own, which then ends."""
    os.chdir(workspace)
    sys.dont_write_bytecode = True
    send(LINK_FD, run(request))
    os._exit(0)
