"""Connects to Anthropic, through LangChain's package for it."""

from typing import Any

import langchain_anthropic
from langchain_core.language_models import BaseChatModel

from .errors import ModelError
from .settings import Endpoint
from .streams import StreamCheckMixin


class ChatAnthropic(StreamCheckMixin, langchain_anthropic.ChatAnthropic):
    pass


def connect(endpoint: Endpoint, options: dict[str, Any], extra_body: dict[str, Any]) -> BaseChatModel:
    if not endpoint.key:
        raise ModelError(f"No API key for Anthropic. Set {endpoint.key_variable}.")
    is_token = endpoint.key_variable.endswith("TOKEN")
    given: dict[str, Any] = (
        {"api_key": "", "auth_token": endpoint.key} if is_token else {"api_key": endpoint.key}
    )
    if endpoint.url:
        given["base_url"] = endpoint.url
    else:  # it caches only on request; a gateway may not know the field
        extra_body = {"cache_control": {"type": "ephemeral"}} | extra_body
    # The package keeps a stream's thinking blocks only if it knows that they were asked for.
    given |= {name: extra_body.pop(name) for name in ("thinking", "max_tokens") if name in extra_body}
    return ChatAnthropic(
        key_variable=endpoint.key_variable,
        url_variable=endpoint.url_variable,
        model_kwargs={"extra_body": extra_body} if extra_body else {},
        **given,
        **options,
    )
