"""Functions of the host that a snippet may call. Only JSON values cross, in either direction."""

import functools
import inspect
import json
import keyword
from collections.abc import Callable, Iterable
from typing import Any

from ..wire.arrays import plain

MOST_VALUE_CHARS = 8 << 20


class HostFunction:
    """A plain function, or a LangChain tool: that is known by its shape, so LangChain is not imported."""

    def __init__(self, target: Any) -> None:
        self._is_tool = hasattr(target, "invoke") and hasattr(target, "tool_call_schema")
        self._target = target
        self.name: str = target.name if self._is_tool else getattr(target, "__name__", "")
        if (
            not (self._is_tool or callable(target))
            or not self.name.isidentifier()
            or keyword.iskeyword(self.name)
        ):
            raise ValueError(f"A host function needs a name that Python can call, and {target!r} has none.")
        if self._is_tool:
            shown = (f"{name}: {field.get('type', 'any')}" for name, field in target.args.items())
            self.signature, self.doc = f"({', '.join(shown)})", str(target.description)
        else:
            self.signature, self.doc = str(inspect.signature(target)), inspect.getdoc(target) or ""

    def call(self, args: list[Any], kwargs: dict[str, Any]) -> str:
        """The result as JSON. Raises whatever the function or the check of its arguments raises."""
        value = self._call_tool(args, kwargs) if self._is_tool else self._validated(*args, **kwargs)
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
        try:
            text = json.dumps(value, allow_nan=False, default=plain)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.name}() returned something that is not a JSON value: {error}") from None
        if len(text) > MOST_VALUE_CHARS:
            raise ValueError(f"{self.name}() returned more than {MOST_VALUE_CHARS >> 20} MB")
        return text

    def _call_tool(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # Binding refuses other names, such as those of arguments that only the host may inject.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in self._target.args])
        arguments = dict(signature.bind_partial(*args, **kwargs).arguments)
        only_async = getattr(self._target, "func", True) is None
        return self._target.ainvoke(arguments) if only_async else self._target.invoke(arguments)

    @functools.cached_property
    def _validated(self) -> Callable[..., Any]:
        """Making it takes longer than all the rest of a call."""
        from pydantic import ConfigDict, validate_call

        checking = validate_call(config=ConfigDict(arbitrary_types_allowed=True))
        validated: Callable[..., Any] = checking(self._target)
        return validated


def by_name(targets: Iterable[Any]) -> dict[str, HostFunction]:
    functions: dict[str, HostFunction] = {}
    for function in map(HostFunction, targets):
        if functions.setdefault(function.name, function) is not function:
            raise ValueError(f"Two host functions are named {function.name}.")
    return functions
