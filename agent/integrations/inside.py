"""Runs one of this package's own functions in a sandbox."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from sandbox import Sandbox

_MOST_REPLY_BYTES = 32 << 20
# The reply goes by file, because what a snippet prints is cut to the size that suits a model.
_CALL = """
import json, os, tempfile
with open(os.path.join(tempfile.gettempdir(), ".sandcell-reply"), "w") as reply:
    json.dump({name}(*json.loads({arguments!r})), reply)
print("\\n" + reply.name)
"""


def call_inside(box: Sandbox, function: Callable[..., object], *arguments: object) -> Any:
    """`function` must import what it needs, and take and give JSON values. One call at a time for each box.

    It leaves no name in the session. The reply comes from the sandbox, so it deserves no trust.

    Raises:
        OSError: it failed; the message is the last line of its error.
    """
    call = _CALL.format(name=function.__name__, arguments=json.dumps(arguments))
    source = f"from typing import Any\n{inspect.getsource(function)}{call}"
    timeout = max(box.limits.timeout, 60)
    result = box.python(f"exec({source!r}, {{}})", timeout=timeout, approve=lambda _: True)
    if not result.ok:
        raise OSError((result.error or result.observation).strip().splitlines()[-1])
    try:
        return json.loads(box.read_file(result.stdout.strip().rpartition("\n")[2], head=_MOST_REPLY_BYTES))
    except ValueError:
        raise OSError("The sandbox's reply is too large or malformed.") from None
