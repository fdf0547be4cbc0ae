"""Connects to OpenAI, Azure and servers like them, and corrects what langchain-openai gets wrong for them."""

import re
import warnings
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import urlsplit

import openai
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_openai import AzureChatOpenAI, ChatOpenAI
from langchain_openai.chat_models.base import BaseChatOpenAI
from pydantic import Field, SecretStr

from .deltas import OWN_FIELDS, AssembledReply, restore
from .errors import ModelError
from .settings import Endpoint
from .streams import StreamCheckMixin

# OpenAI's names: those that refuse `stop` and `max_tokens`, and those that take tools in chat completions.
_REASONS = re.compile(r"o\d|gpt-[5-9]")
_BEFORE_RESPONSES = re.compile(r"(ft:)?(o\d|chat|gpt-([34]|5(\.[0-5])?(-|$)|audio))")
# Arguments that come as an object are read as they were meant, so the client's complaint is only noise.
warnings.filterwarnings("ignore", r"(?s)Pydantic serializer warnings.*field_name='arguments'")


class CompatibilityMixin(BaseChatOpenAI):
    """Adapts requests and replies to the server. It goes before BaseChatOpenAI among the bases."""

    refused: set[str] = Field(default_factory=set, exclude=True)
    """What the server has said that it does not take. Behind a gateway, a model's name does not tell."""

    @property
    def _host(self) -> str:
        return str(self.root_async_client.base_url.host)

    def _learn_from(self, error: openai.APIStatusError) -> bool:
        """Notes what the server refused, and says whether the request is worth sending in another form."""
        said = str(error) if error.status_code in (400, 404, 422) else ""
        found = {"chat"} if re.search(r"v1/responses|Responses API", said, re.IGNORECASE) else set()
        if re.search(r"unsupported|not support", said, re.IGNORECASE):
            found.update(re.findall(r"\b(stop|max_tokens)\b", said))
        if re.search(r"non.?stream|only supports? stream", said, re.IGNORECASE):
            found.add("unstreamed")
        elif "enable_thinking" in said:
            found.add("enable_thinking")
        is_news = not found <= self.refused
        self.refused.update(found)
        return is_news

    def _use_responses_api(self, payload: dict[str, Any]) -> bool:
        return "chat" in self.refused or super()._use_responses_api(payload)

    def _get_request_payload(
        self, input_: LanguageModelInput, *, stop: list[str] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        if self._use_responses_api({**self._default_params, **kwargs}):
            # Unlike chat completions, it stores conversations by default. The reasoning comes along instead.
            private: dict[str, Any] = {"store": False, "include": ["reasoning.encrypted_content"]}
            return super()._get_request_payload(input_, **(private | kwargs))
        payload = super()._get_request_payload(input_, stop=stop, **kwargs)
        name = self.model_name or ""
        is_openai = self._host == "api.openai.com"
        is_strict = _REASONS.match(name) and (is_openai or not _BEFORE_RESPONSES.match(name))
        refused = self.refused | ({"stop", "max_tokens"} if is_strict else set())
        if "stop" in refused:  # the reader drops whatever follows a call anyway
            payload.pop("stop", None)
        if limit := payload.pop("max_completion_tokens", None) or payload.pop("max_tokens", None):
            is_new = "max_tokens" in refused or is_openai  # Ollama ignores the new name
            payload["max_completion_tokens" if is_new else "max_tokens"] = limit
        for message, sent in zip(self._convert_input(input_).to_messages(), payload["messages"], strict=True):
            if sent["role"] == "assistant":
                restore(sent, message.additional_kwargs)
                if self._llm_type == "chat-deepseek" or self._host == "api.deepseek.com":
                    sent.setdefault("reasoning_content", "")  # it wants the field on every turn
        # DashScope refuses a Qwen3 request that would think without streaming. Some models can only think.
        is_dashscope = re.search("dashscope|aliyuncs", self._host + getattr(self, "key_variable", "").lower())
        must_think = "thinking" in name or "enable_thinking" in refused
        if is_dashscope and name.startswith("qwen3") and not (payload.get("stream") or must_think):
            payload["extra_body"] = {"enable_thinking": False} | (payload.get("extra_body") or {})
        return payload

    def _create_chat_result(self, response: Any, generation_info: dict[str, Any] | None = None) -> ChatResult:
        plain = response.model_dump(warnings=False) if isinstance(response, openai.BaseModel) else response
        replies = []
        for choice in (plain.get("choices") if isinstance(plain, dict) else None) or []:
            replies.append(reply := AssembledReply())
            reply.add_whole(choice["message"])
            choice["message"]["tool_calls"] = [
                {"id": call.id, "function": {"name": call.name, "arguments": call.checked_arguments()}}
                for call in reply.calls
            ]
        has_calls = any(reply.calls for reply in replies)
        result = super()._create_chat_result(plain if has_calls else response, generation_info)
        for generation, reply in zip(result.generations, replies, strict=True):
            generation.message.additional_kwargs.update(reply.kept())
        return result

    def _convert_chunk_to_generation_chunk(
        self, chunk: dict[str, Any], default_chunk_class: type, base_generation_info: dict[str, Any] | None
    ) -> ChatGenerationChunk | None:
        held = {}
        for choice in (chunk.get("choices") or [])[:1]:
            delta = choice["delta"] = choice.get("delta") or {}
            held = {name: delta.pop(name, None) for name in ("tool_calls", *OWN_FIELDS)}
        piece = super()._convert_chunk_to_generation_chunk(chunk, default_chunk_class, base_generation_info)
        if piece:  # this method has no state for the stream, so _CallBuffer takes it from here
            piece.message.additional_kwargs["held"] = held
        return piece

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        while "unstreamed" not in self.refused:
            try:
                return super()._generate(*args, **kwargs)
            except openai.APIStatusError as error:
                if not self._learn_from(error):
                    raise
        return generate_from_stream(self._stream(*args, **kwargs))

    async def _agenerate(self, *args: Any, **kwargs: Any) -> ChatResult:
        while "unstreamed" not in self.refused:
            try:
                return await super()._agenerate(*args, **kwargs)
            except openai.APIStatusError as error:
                if not self._learn_from(error):
                    raise
        return await agenerate_from_stream(self._astream(*args, **kwargs))

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        stream = _CallBuffer()
        while True:
            try:
                yield from map(stream.passed, super()._stream(*args, **kwargs))
                break
            except openai.APIStatusError as error:  # a status comes before the first piece
                if not self._learn_from(error):
                    raise
        yield stream.rest()

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        stream = _CallBuffer()
        while True:
            try:
                async for piece in super()._astream(*args, **kwargs):
                    yield stream.passed(piece)
                break
            except openai.APIStatusError as error:
                if not self._learn_from(error):
                    raise
        yield stream.rest()


class _CallBuffer:
    """Lets the text through, and holds the calls until they are whole."""

    def __init__(self) -> None:
        self._reply = AssembledReply()
        self._ending: dict[str, Any] = {}

    def passed(self, piece: ChatGenerationChunk) -> ChatGenerationChunk:
        self._reply.add_delta(piece.message.additional_kwargs.pop("held", {}))
        if (piece.generation_info or {}).get("finish_reason"):  # given twice, it would become "lengthlength"
            if self._ending.get("finish_reason") in (None, "stop", "tool_calls"):
                self._ending = piece.generation_info or {}
            piece.generation_info = None
        return piece

    def rest(self) -> ChatGenerationChunk:
        calls = [
            tool_call_chunk(name=call.name, args=call.checked_arguments(), id=call.id, index=index)
            for index, call in enumerate(self._reply.calls)
        ]
        message = AIMessageChunk(content="", tool_call_chunks=calls, additional_kwargs=self._reply.kept())
        return ChatGenerationChunk(message=message, generation_info=self._ending or None)


class ChatCompatible(StreamCheckMixin, CompatibilityMixin, ChatOpenAI):
    pass


class ChatAzure(StreamCheckMixin, CompatibilityMixin, AzureChatOpenAI):
    pass


def arguments(endpoint: Endpoint, options: dict[str, Any], extra_body: dict[str, Any]) -> dict[str, Any]:
    return options | {
        "extra_body": extra_body or None,
        "key_variable": endpoint.key_variable,
        "url_variable": endpoint.url_variable,
        "stream_usage": True,
        "stream_chunk_timeout": options["timeout"],
    }


def connect(endpoint: Endpoint, options: dict[str, Any], extra_body: dict[str, Any]) -> BaseChatModel:
    responses: bool | None = False  # few other servers have /v1/responses, whatever a model's name
    if urlsplit(endpoint.url).hostname in (None, "api.openai.com"):
        responses = None if _BEFORE_RESPONSES.match(options["model"]) else True
    return ChatCompatible(
        base_url=endpoint.url or None,
        api_key=SecretStr(endpoint.key or "not-needed"),  # the client insists on one
        use_responses_api=responses,
        **arguments(endpoint, options, extra_body),
    )


def connect_azure(
    endpoint: Endpoint, options: dict[str, Any], extra_body: dict[str, Any], version: str
) -> BaseChatModel:
    if not endpoint.url:
        raise ModelError("No address for Azure. Set AZURE_OPENAI_ENDPOINT, or --base-url.")
    if not version:
        raise ModelError("Azure needs an API version. Set OPENAI_API_VERSION, such as 2025-04-01-preview.")
    given: dict[str, Any] = {"azure_endpoint": endpoint.url}
    if "/openai" in urlsplit(endpoint.url).path:
        given = {"azure_endpoint": None, "base_url": endpoint.url}
    if endpoint.key:
        given["azure_ad_token" if endpoint.key_variable.endswith("TOKEN") else "api_key"] = endpoint.key
    return ChatAzure(api_version=version, **given, **arguments(endpoint, options, extra_body))
