"""Talks to any model: native tool calls or text, within its context and a limit of steps."""

import json
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Literal, cast

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, SystemMessage, ToolCall, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ValidationError

from ..models.errors import ModelError, explain, overflows_context, rejects_tools
from ..prompting import history, prompt
from .corrections import new_id, no_such_tool, refused, repetition, was_cut_off, with_calls
from .dialects import Tools, tool_named
from .replies import BAD_JSON, read_reply

Protocol = Literal["auto", "native", "text"]
Request = ModelRequest[Any]
Response = ModelResponse[Any]
_UNKNOWN_CONTEXT = 32_000


class ProtocolMiddleware(AgentMiddleware[Any, Any, Any]):
    """Goes last in the list, nearest to the model, so that all other middleware sees plain tool calls."""

    def __init__(
        self, model: BaseChatModel, protocol: Protocol, max_steps: int, context_tokens: int | None
    ) -> None:
        profile = model.profile or {}
        self._may_switch = protocol == "auto"
        self._text = protocol == "text" or (protocol == "auto" and profile.get("tool_calling") is False)
        # Behind a base URL, a well-known name says nothing of the server.
        listed = profile.get("tool_calling") and not getattr(model, "openai_api_base", None)
        self._sees_tools = protocol == "native" or bool(listed)
        self._max_steps = max_steps
        self._context = context_tokens or profile.get("max_input_tokens") or _UNKNOWN_CONTEXT
        self._count: Callable[[str], int] = getattr(model, "count_tokens", history.estimate_tokens)

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        exchange = self._exchange(request)
        step = next(exchange)
        while isinstance(step, ModelRequest):
            outcome: Response | Exception
            try:
                outcome = handler(step)
            except Exception as error:
                outcome = error
            step = exchange.send(outcome)
        return step

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        exchange = self._exchange(request)
        step = next(exchange)
        while isinstance(step, ModelRequest):
            outcome: Response | Exception
            try:
                outcome = await handler(step)
            except Exception as error:
                outcome = error
            step = exchange.send(outcome)
        return step

    def _exchange(self, request: Request) -> Generator[Request | Response, Response | Exception, None]:
        """Yields each request to make, is sent its outcome, and yields the response last."""
        schemas = [
            s["function"] for tool in request.tools if "function" in (s := convert_to_openai_tool(tool))
        ]
        tools = {s["name"]: list(s.get("parameters", {}).get("properties", {})) for s in schemas}
        # Counted from the messages, because LangChain's own counter starts again at each approval.
        turn = request.state["messages"][history.turn_start(request.state["messages"]) :]
        last_chance = sum(isinstance(message, AIMessage) for message in turn) >= self._max_steps
        context = self._context
        while True:
            in_text = self._text
            sent = self._fitted(request, schemas, in_text, context, last_chance)
            outcome = yield sent
            if isinstance(outcome, ModelError):
                raise outcome
            if isinstance(outcome, ValidationError) and "tool_calls" in str(outcome):
                # LangChain raises on arguments that are JSON but no object, such as JSON encoded twice.
                reply = AIMessage("", response_metadata={"unread": True})
                response = refused(reply, [ToolCall(name="python", args={}, id=new_id())], BAD_JSON)
                break
            if isinstance(outcome, Exception):
                if overflows_context(outcome) and context > self._context // 8:
                    context = min(context, history.size_of(_all_of(sent), self._count)) * 3 // 4
                    if len(sent.messages) > 1:
                        continue
                elif self._may_switch and not in_text and rejects_tools(outcome):
                    self._text = True
                    continue
                raise explain(outcome, request.model) from None  # the cause may quote the key
            reply = cast(AIMessage, outcome.result[0])
            if reply.tool_calls or reply.invalid_tool_calls:
                self._sees_tools = True
                response = _named(reply, tools)
                break
            dropped = False
            if not (in_text or self._sees_tools) and (probe := _probe(sent, reply)):
                bare = yield probe
                if isinstance(bare, ModelResponse) and (without := _prompt_tokens(bare.result[0])):
                    dropped = without == _prompt_tokens(reply)
                    self._sees_tools = not dropped
            response = _read(reply, tools, fences=in_text or not self._sees_tools)
            wrote_call = len(response.result) == 1 and _calls(response)
            if self._may_switch and not self._sees_tools and (dropped or wrote_call):
                self._text = True
            if wrote_call or not dropped:  # otherwise it answered without knowing that it has tools
                break
        yield self._stopped(reply, turn) if last_chance and _calls(response) else response

    def _fitted(
        self, request: Request, schemas: list[dict[str, Any]], in_text: bool, context: int, last: bool
    ) -> Request:
        messages = list(request.messages)
        if messages and isinstance(result := messages[-1], ToolMessage):
            notes = [result.text, repetition(messages), prompt.LAST_CHANCE * last]
            messages[-1] = (
                result.model_copy(update={"content": "\n".join(filter(None, notes))})
                if any(notes[1:])
                else result
            )
        system = request.system_prompt or ""
        if in_text:
            examples = prompt.worked_examples(schemas, has_pandas=", pandas" in system)
            system = f"{system}\n\n{prompt.text_protocol(schemas)}"
            fixed = self._count(system) + history.size_of(examples, self._count)
        else:
            fixed = self._count(system + json.dumps(schemas, ensure_ascii=False))
        room_to_reply = min(context // 6, 4000)
        messages = history.trimmed(messages, context - room_to_reply - fixed, self._count)
        if not in_text:
            return request.override(messages=messages)
        return request.override(
            system_message=SystemMessage(system),
            messages=[*examples, *history.as_text(messages)],
            tools=[],
            model_settings={"stop": ["\nObservation:"], **request.model_settings},
        )

    def _stopped(self, reply: AIMessage, turn: list[AnyMessage]) -> Response:
        steps = history.steps_of_turn(turn)
        worked = [result for _, result in steps if result.status == "success"]
        found = dict.fromkeys(
            history.shortened(result.text, 500) for result in [*worked[-3:], *(r for _, r in steps[-1:])]
        )
        text = f"Stopped at the step limit ({self._max_steps}) with no final answer. The latest results:\n\n"
        metadata = {**reply.response_metadata, "incomplete": "step_limit"}
        return ModelResponse(
            [with_calls(reply, [], content=text + "\n\n".join(found), response_metadata=metadata)]
        )


def _all_of(request: Request) -> list[AnyMessage]:
    return [request.system_message or SystemMessage(""), *request.messages]


def _calls(response: Response) -> bool:
    reply = response.result[0]
    return isinstance(reply, AIMessage) and bool(reply.tool_calls or reply.invalid_tool_calls)


def _prompt_tokens(reply: object) -> int:
    return int((getattr(reply, "usage_metadata", None) or {}).get("input_tokens", 0))


def _probe(sent: Request, reply: AIMessage) -> Request | None:
    """The same request with no tools. If the server counts as many tokens in it, it drops the tools."""
    counts_truly = _prompt_tokens(reply) > history.size_of(_all_of(sent)) // 2
    if not (counts_truly and hasattr(sent.model, "openai_api_base")):
        return None
    quiet = sent.model.model_copy(
        update={"disable_streaming": True, "streaming": False, "tags": ["nostream"], "max_tokens": 1}
    )
    return sent.override(model=quiet, tools=[])


def _named(reply: AIMessage, tools: Tools) -> Response:
    """Puts decorated names right, and corrects a reply that calls a tool which does not exist."""
    calls = [
        ToolCall(name=tool_named(c["name"], tools), args=c["args"], id=c["id"] or new_id(), type="tool_call")
        for c in reply.tool_calls
    ]
    if unknown := [call["name"] for call in calls if call["name"] not in tools]:
        return refused(reply, calls, no_such_tool(unknown[0], tools))
    return ModelResponse([reply.model_copy(update={"tool_calls": calls})])


def _read(reply: AIMessage, tools: Tools, fences: bool) -> Response:
    cut_off = was_cut_off(reply)
    reading = read_reply(reply.text, tools, cut_off=cut_off, fences=fences)
    metadata = dict(reply.response_metadata)
    if reading.problem:
        reply = reply.model_copy(
            update={"content": reading.text, "response_metadata": metadata | {"unread": True}}
        )
        return refused(reply, [ToolCall(name="python", args={}, id=new_id())], reading.problem)
    if reading.tool:  # the call is whole, even if what followed it was cut off
        call = ToolCall(name=reading.tool, args=reading.arguments, id=new_id())
        metadata = {key: value for key, value in metadata.items() if not key.endswith("_reason")}
        return _named(with_calls(reply, [call], content=reading.text, response_metadata=metadata), tools)
    if cut_off:
        text = f"{reading.text}\n\n[The reply was cut off at the model's length limit.]"
        return ModelResponse(
            [with_calls(reply, [], content=text, response_metadata=metadata | {"incomplete": "length"})]
        )
    return ModelResponse(
        [reply if reading.text == reply.text else with_calls(reply, [], content=reading.text)]
    )
