"""ChatOpenAI, made fit for the servers that only resemble OpenAI's."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

_REASONING = "reasoning_content"


class ChatCompatible(ChatOpenAI):
    key_variable: str = "OPENAI_API_KEY"
    """What to name when the key is refused."""

    def _get_request_payload(
        self, input_: LanguageModelInput, *, stop: list[str] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        payload = super()._get_request_payload(input_, stop=stop, **kwargs)
        if not self.openai_api_base or "api.openai.com" in self.openai_api_base:
            return payload
        if "max_completion_tokens" in payload:  # Ollama ignores the newer name
            payload["max_tokens"] = payload.pop("max_completion_tokens")
        # DeepSeek wants the reasoning behind a call sent back with it.
        for message, sent in zip(self._convert_input(input_).to_messages(), payload["messages"], strict=True):
            if sent.get("tool_calls") and _REASONING in message.additional_kwargs:
                sent[_REASONING] = message.additional_kwargs[_REASONING]
        # DashScope refuses a Qwen3 request that would think without streaming.
        if (
            self.model_name.startswith("qwen3")
            and "dashscope" in self.openai_api_base + self.key_variable.lower()
        ):
            default = {} if payload.get("stream") else {"enable_thinking": False}
            payload["extra_body"] = default | (payload.get("extra_body") or {})
        return payload

    def _create_chat_result(self, response: Any, generation_info: dict[str, Any] | None = None) -> ChatResult:
        result = super()._create_chat_result(response, generation_info)
        choices = (response if isinstance(response, dict) else response.model_dump(warnings=False))["choices"]
        for generation, choice in zip(result.generations, choices, strict=True):
            if reasoning := choice["message"].get(_REASONING):
                generation.message.additional_kwargs[_REASONING] = reasoning
        return result

    def _convert_chunk_to_generation_chunk(
        self, chunk: dict[str, Any], default_chunk_class: type, base_generation_info: dict[str, Any] | None
    ) -> ChatGenerationChunk | None:
        piece = super()._convert_chunk_to_generation_chunk(chunk, default_chunk_class, base_generation_info)
        for choice in chunk.get("choices") or []:
            if piece and (reasoning := choice["delta"].get(_REASONING)):
                piece.message.additional_kwargs[_REASONING] = reasoning
        return piece

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        pieces = []
        for piece in super()._stream(*args, **kwargs):
            pieces.append(piece)
            yield piece
        yield from _mark_if_broken(pieces)

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        pieces = []
        async for piece in super()._astream(*args, **kwargs):
            pieces.append(piece)
            yield piece
        for mark in _mark_if_broken(pieces):
            yield mark


def _mark_if_broken(pieces: list[ChatGenerationChunk]) -> Iterator[ChatGenerationChunk]:
    """LangChain completes half a call's JSON, and a stream that just ends has no finish reason to say so."""
    whole: Any = AIMessageChunk(content="") + [piece.message for piece in pieces]
    try:
        for call in whole.tool_call_chunks:
            json.loads(call["args"] or "{}", strict=False)
    except ValueError:
        yield ChatGenerationChunk(message=AIMessageChunk(content="", response_metadata={"broken_call": True}))


def connect(model: str, base_url: str, key: str, key_variable: str, options: dict[str, Any]) -> BaseChatModel:
    if base_url and "api.openai.com" not in base_url:
        # Otherwise a name such as "codex" is sent to /v1/responses, which few servers have.
        options = {"use_responses_api": False, **options}
    return ChatCompatible(
        model=model,
        base_url=base_url or None,
        api_key=SecretStr(key or "not-needed"),  # the client insists on one
        key_variable=key_variable,
        stream_usage=True,
        stream_chunk_timeout=options["timeout"],
        **options,
    )
