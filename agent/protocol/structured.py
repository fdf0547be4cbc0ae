"""`response_format`: the answer as data, from a model that calls tools and from one that does not.

LangChain's own way forces a tool call in every reply, which reasoning models refuse and Ollama ignores.
"""

import contextlib
import json
from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain.agents.structured_output import AutoStrategy, OutputToolBinding, ProviderStrategy, ToolStrategy
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool

from ..prompting.messages import noted
from .corrections import refused, unread
from .dialects import Tools, in_json, tool_named
from .responses import Response, reply_of


class AnswerFormat:
    def __init__(self, response_format: Any) -> None:
        is_strategy = isinstance(response_format, AutoStrategy | ProviderStrategy | ToolStrategy)
        specs = ToolStrategy(response_format.schema if is_strategy else response_format).schema_specs
        if isinstance(response_format, ToolStrategy):
            specs = response_format.schema_specs
        self._bindings = {spec.name: OutputToolBinding.from_schema_spec(spec) for spec in specs}
        self._schemas = [spec.json_schema for spec in specs]
        self.by_provider = response_format if isinstance(response_format, ProviderStrategy) else None

    @property
    def names(self) -> list[str]:
        return list(self._bindings)

    @property
    def tools(self) -> list[BaseTool]:
        return [] if self.by_provider else [binding.tool for binding in self._bindings.values()]

    def instruction(self, in_text: bool) -> str:
        if self.by_provider and not in_text:
            return "Give the final answer as one JSON object."
        if in_text:
            schemas = " or ".join(json.dumps(schema, ensure_ascii=False) for schema in self._schemas)
            rule = f"The Final Answer must be only a JSON object that fits this schema: {schemas}"
            return f"{rule}\n{self._form()}"
        return f"Give the final answer by calling {' or '.join(self._bindings)}."

    def applied(self, response: Response, in_text: bool, tools: Tools) -> Response:
        """Gives an answer its `structured_response`, or a correction if it does not fit the schema."""
        reply = reply_of(response)
        if response.result[1:] or reply.response_metadata.get("incomplete"):
            return response
        if not reply.tool_calls:
            try:
                return ModelResponse([reply], self._parsed(_json_in(reply.text, tools), self.names))
            except ValueError as error:
                return unread(reply, f"{error}\n{self._form() if in_text else self.instruction(in_text)}")
        if not any(call["name"] in self._bindings for call in reply.tool_calls):
            return response
        call, *others = reply.tool_calls
        if others:
            return refused(reply, reply.tool_calls, "Nothing ran. Give the final answer once, and by itself.")
        try:
            answer = self._parsed(call["args"], [call["name"]])
        except ValueError as error:
            return refused(reply, [call], str(error))
        result = ToolMessage("Accepted.", tool_call_id=call["id"], name=call["name"])
        last = AIMessage(json.dumps(call["args"], ensure_ascii=False))
        return ModelResponse([noted(reply, structured=True), result, last], answer)

    def _form(self) -> str:
        """Writes a form to fill in, since a small model cannot write an object from its schema."""
        forms = (
            ", ".join(f"{json.dumps(key, ensure_ascii=False)}: ..." for key in schema.get("properties", {}))
            for schema in self._schemas
        )
        return "Give it in this form, with the values filled in:\n" + "\nor\n".join(
            f"Final Answer: {{{form}}}" for form in forms
        )

    def _parsed(self, value: dict[str, Any], names: list[str]) -> Any:
        problems = []
        for name in names:
            try:
                return self._bindings[name].parse(value)
            except ValueError as error:
                problems.append(str(error)[:1000])
        raise ValueError("\n".join(problems))


def _json_in(text: str, tools: Tools) -> dict[str, Any]:
    """Returns the one object in an answer, which may have a fence or a few words around it."""
    with contextlib.suppress(ValueError, RecursionError):
        before, brace, rest = text.partition("{")
        value: dict[str, Any] = json.loads(brace + rest[: rest.rindex("}") + 1], strict=False)
        call = in_json(value, tools)
        quotes_a_call = call and tool_named(call[0], tools) in tools
        if "[" not in before and not quotes_a_call:
            return value
    raise ValueError("The answer is not a JSON object.")
