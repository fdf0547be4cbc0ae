"""Connects to DeepSeek. LangChain's package for it reads `reasoning_content`, but does not send it back."""

from typing import Any

import langchain_deepseek
from langchain_core.language_models import BaseChatModel
from pydantic import SecretStr

from .compatible import CompatibilityMixin, arguments
from .settings import Endpoint
from .streams import StreamCheckMixin


class ChatDeepSeek(StreamCheckMixin, CompatibilityMixin, langchain_deepseek.ChatDeepSeek):
    def _learn_from(self, error: Any) -> bool:
        return False  # the package has no way to /v1/responses


def connect(endpoint: Endpoint, options: dict[str, Any], extra_body: dict[str, Any]) -> BaseChatModel:
    return ChatDeepSeek(
        base_url=endpoint.url,
        api_key=SecretStr(endpoint.key),
        use_responses_api=False,
        **arguments(endpoint, options, extra_body),
    )
