"""Functions of the host that a snippet may call. `function_calls.py` runs them."""

import functools
import inspect
import keyword
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class StopSnippet(Exception):
    """Raise it in a host function to end the snippet that called it, as `sys.exit()` there would."""


def is_tool(target: object) -> bool:
    """Says whether it is a LangChain tool. That is known by its shape, so LangChain is not imported."""
    return not inspect.isclass(target) and hasattr(target, "invoke") and hasattr(target, "tool_call_schema")


class ClientsFunction:
    """Gives a server's snippets a name to call. The client answers the calls."""

    def __init__(self, name: str, doc: str) -> None:
        self.__name__ = name
        self.__doc__ = doc

    def __call__(self) -> None:
        raise RuntimeError("It runs at the client that brought it, so only that client's calls can use it.")


class HostFunction:
    """A plain function, or a LangChain tool."""

    def __init__(self, target: Any) -> None:
        self._is_tool = is_tool(target)
        self._target = target
        self.runs_at_the_client = isinstance(target, ClientsFunction)
        self.name: str = target.name if self._is_tool else getattr(target, "__name__", "")
        if (
            not (self._is_tool or callable(target))
            or not self.name.isidentifier()
            or keyword.iskeyword(self.name)
        ):
            raise ValueError(f"A host function needs a name that Python can call, and {target!r} has none.")
        if self._is_tool:
            shown = _types_of_tool(target)
            # Binding refuses other names, such as those of arguments that only the host may inject.
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            self._signature = inspect.Signature([inspect.Parameter(name, kind) for name in shown])
            self.signature = f"({', '.join(f'{name}: {it}' for name, it in shown.items())})"
            self.doc = str(target.description)
        else:
            self._signature = inspect.signature(target)
            self.signature = str(self._signature)
            self.doc = inspect.getdoc(target) or ""

    def describe(self) -> str:
        return f"{self.name}{self.signature}: {self.doc}"

    def call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the result. Raises whatever the function or the check of its arguments raises."""
        if self.runs_at_the_client:  # in a named session, and this is another client's call
            return self._target()
        bound = self._bind(args, kwargs)
        if self._is_tool:
            only_async = getattr(self._target, "func", True) is None
            value = (self._target.ainvoke if only_async else self._target.invoke)(dict(bound.arguments))
        else:
            value = self._validated(*bound.args, **bound.kwargs)
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
        return value

    def _bind(self, args: list[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        from .arguments import as_annotated

        bound = self._signature.bind_partial(*args, **kwargs)
        for name, value in bound.arguments.items():
            bound.arguments[name] = as_annotated(value, self._annotations.get(name, inspect.Parameter.empty))
        return bound

    @functools.cached_property
    def _function(self) -> Any:
        """The target in a form that pydantic takes, which one under `functools.cache` is not."""
        target = self._target
        if isinstance(target, types.FunctionType | types.MethodType | functools.partial):
            return target
        return functools.wraps(target)(lambda *args, **kwargs: target(*args, **kwargs))

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        if self._is_tool:
            return _annotations_of_tool(self._target)
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        return typing.get_type_hints(function)

    @functools.cached_property
    def _validated(self) -> Callable[..., Any]:
        """Returns the function with a check of its arguments.

        Making it takes longer than all the rest of a call.
        """
        from pydantic import ConfigDict, validate_call

        checking = validate_call(config=ConfigDict(arbitrary_types_allowed=True))
        validated: Callable[..., Any] = checking(self._function)
        return validated


def _annotations_of_tool(tool: Any) -> dict[str, Any]:
    if fields := getattr(tool.tool_call_schema, "model_fields", None):
        return {name: field.annotation for name, field in fields.items()}
    return dict.fromkeys(tool.args, list)  # its schema is JSON's, so it wants Python's own types


def _types_of_tool(tool: Any) -> dict[str, str]:
    from pydantic.errors import PydanticInvalidForJsonSchema

    try:
        return {name: field.get("type", "any") for name, field in tool.args.items()}
    except PydanticInvalidForJsonSchema:  # it takes something like a frame
        return {name: inspect.formatannotation(it) for name, it in _annotations_of_tool(tool).items()}


def by_name(targets: Iterable[Any]) -> dict[str, HostFunction]:
    functions: dict[str, HostFunction] = {}
    for function in map(HostFunction, targets):
        if functions.setdefault(function.name, function) is not function:
            raise ValueError(f"Two host functions are named {function.name}.")
    return functions


def docs_of(functions: Mapping[str, HostFunction]) -> dict[str, str]:
    """Returns what a guest needs to offer the functions: their names and docstrings."""
    return {name: function.doc for name, function in functions.items()}
