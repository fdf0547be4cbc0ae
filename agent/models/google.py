"""Connects to Gemini, through LangChain's package for it."""

from typing import Any

import langchain_google_genai
from langchain_core.language_models import BaseChatModel

from .settings import Endpoint
from .streams import StreamCheckMixin


class ChatGoogleGenerativeAI(StreamCheckMixin, langchain_google_genai.ChatGoogleGenerativeAI):
    pass


def connect(endpoint: Endpoint, options: dict[str, Any], extra_body: dict[str, Any]) -> BaseChatModel:
    """Makes the model. The package builds the body from its own options, so `extra_body` gives those."""
    given: dict[str, Any] = {"base_url": endpoint.url, "api_key": endpoint.key}
    return ChatGoogleGenerativeAI(
        key_variable=endpoint.key_variable,
        url_variable=endpoint.url_variable,
        **{name: value for name, value in given.items() if value},
        **(options | {"max_retries": options["max_retries"] + 1} | extra_body),  # it counts the first try
    )
