"""Connects to Ollama's own API, which takes the context size, and corrects what its package gets wrong."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import langchain_ollama
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from pydantic import Field, SecretStr

from .errors import is_transient
from .settings import Endpoint
from .streams import BROKE_OFF

_BESIDE_OPTIONS = ("think", "keep_alive", "format")
_PAUSE = 0.25


class ChatOllama(langchain_ollama.ChatOllama):
    key_variable: str = ""
    url_variable: str = ""
    api_key: SecretStr | None = None  # so that a ModelError can leave it out
    client_kwargs: dict[str, Any] | None = Field(default=None, exclude=True, repr=False)  # holds the key
    max_retries: int = 0
    extra_body: dict[str, Any] = Field(default_factory=dict)
    reasoning: bool | str | None = True  # otherwise the package drops the model's thinking

    def _chat_params(
        self, messages: list[BaseMessage], stop: list[str] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        extra = self.extra_body | self.extra_body.get("options", {})
        extra.pop("options", None)
        if limit := kwargs.pop("max_tokens", None) or extra.get("max_tokens"):
            extra["num_predict"] = limit
        extra.pop("max_tokens", None)
        # Asked to think, a model that cannot is refused. Left alone, one that can does.
        params = super()._chat_params(messages, stop, **({"reasoning": None} | kwargs))
        params |= {name: extra.pop(name) for name in _BESIDE_OPTIONS if name in extra}
        params["options"] = extra | params["options"]
        # The client drops `tool_call_id`, and templates tell results apart by this.
        for message, sent in zip(messages, params["messages"], strict=True):
            if message.type == "tool":
                sent["tool_name"] = message.name
        return params

    def _create_chat_stream(self, *args: Any, **kwargs: Any) -> Iterator[Mapping[str, Any] | str]:
        part = None
        for attempt in itertools.count():
            try:
                for part in super()._create_chat_stream(*args, **kwargs):
                    yield _as_written(part)
                return _check_done(part)
            except Exception as error:
                if part or attempt >= self.max_retries or not is_transient(error):
                    raise
            time.sleep(_PAUSE * 2**attempt)

    async def _acreate_chat_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Mapping[str, Any] | str]:
        part = None
        for attempt in itertools.count():
            try:
                async for part in super()._acreate_chat_stream(*args, **kwargs):
                    yield _as_written(part)
                _check_done(part)
                return
            except Exception as error:
                if part or attempt >= self.max_retries or not is_transient(error):
                    raise
            await asyncio.sleep(_PAUSE * 2**attempt)


def _as_written(part: Any) -> dict[str, Any]:
    """Turns each call's arguments into JSON text, or the package would make the code "[1, 2]" a list."""
    plain: dict[str, Any] = part.model_dump()
    for call in plain["message"]["tool_calls"] or []:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    plain["message"]["content"] = plain["message"]["content"] or ""
    return plain


def _check_done(last: Any) -> None:
    if not (last and last.done):
        raise EOFError(BROKE_OFF)


def connect(endpoint: Endpoint, options: dict[str, Any], extra_body: dict[str, Any]) -> BaseChatModel:
    headers = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
    return ChatOllama(
        model=options["model"],
        base_url=endpoint.url,
        api_key=SecretStr(endpoint.key),
        key_variable=endpoint.key_variable,
        url_variable=endpoint.url_variable,
        client_kwargs={"timeout": options["timeout"], "headers": headers},
        max_retries=options["max_retries"],
        extra_body=extra_body,
    )
