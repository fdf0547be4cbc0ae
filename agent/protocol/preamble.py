"""Builds and caches what stands before the conversation in a request: instructions, tools and examples."""

import copy
import json
from typing import Any, NamedTuple

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import AnyMessage, SystemMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from ..prompting import prompt
from ..prompting.messages import suffixed
from ..prompting.sizes import Count, size_of
from .structured import AnswerFormat


class Opening(NamedTuple):
    system: SystemMessage
    examples: list[AnyMessage]
    tokens: int  # of these and the tools


class Preamble:
    def __init__(self, request: ModelRequest[Any]) -> None:
        self._system = copy.deepcopy(request.system_message)
        self._response_format = request.response_format
        self._schemas = _schemas(request.tools)
        self._openings: dict[tuple[bool, bool, int], Opening] = {}
        self.format = AnswerFormat(request.response_format) if request.response_format else None
        self.answer_tools = self.format.tools if self.format else []
        self._all_schemas = [*self._schemas, *_schemas(self.answer_tools)]
        self.arguments = {
            schema["name"]: list(schema.get("parameters", {}).get("properties", {}))
            for schema in self._all_schemas
        }

    def serves(self, request: ModelRequest[Any]) -> bool:
        return (
            request.response_format is self._response_format
            and request.system_message == self._system
            and _schemas(request.tools) == self._schemas
        )

    def opening(self, in_text: bool, has_pandas: bool, context: int, count: Count) -> Opening:
        if (key := (in_text, has_pandas, context)) not in self._openings:
            additions = [prompt.text_protocol(self._schemas)] if in_text else []
            additions += [self.format.instruction(in_text)] if self.format else []
            system = suffixed(self._system or SystemMessage(""), "\n\n".join(additions), "\n\n")
            examples = prompt.worked_examples(self._schemas, has_pandas, context) if in_text else []
            tools = 0 if in_text else count(json.dumps(self._all_schemas, ensure_ascii=False))
            self._openings[key] = Opening(system, examples, size_of([system, *examples], count) + tools)
        return self._openings[key]


def _schemas(tools: list[Any]) -> list[dict[str, Any]]:
    return [schema["function"] for tool in tools if "function" in (schema := convert_to_openai_tool(tool))]
