"""Collects what is known of a model: whether it sees its tools, and how much fits in its context."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage

from ..prompting.sizes import Count, estimate_tokens, size_of

_UNKNOWN_CONTEXT = 32_000
_log = logging.getLogger("sandcell")


@dataclass
class ModelEvidence:
    name: str
    author: str  # alike for models that can read each other's reasoning
    sees_tools: bool | None  # None until something shows it for certain
    stated_context: int
    context: int  # less than stated, once the server has refused a request that should have fitted
    count: Count

    @classmethod
    def of(cls, model: BaseChatModel, context_tokens: int | None) -> "ModelEvidence":
        profile = model.profile or {}
        sees_tools = profile.get("tool_calling")
        if sees_tools and getattr(model, "openai_api_base", None):
            sees_tools = None  # behind a base URL, a well-known name says nothing of the server
        context = context_tokens or profile.get("max_input_tokens") or _UNKNOWN_CONTEXT
        count = getattr(model, "count_tokens", estimate_tokens)
        return cls(name_of(model), _author(model), sees_tools, context, context, count)

    def learn(self, sees_tools: bool, because: str) -> None:
        if sees_tools != self.sees_tools:
            _log.debug("%s %s its tools: %s", self.name, "sees" if sees_tools else "does not see", because)
            self.sees_tools = sees_tools


def name_of(model: BaseChatModel) -> str:
    return str(getattr(model, "model_name", None) or getattr(model, "model", None) or type(model).__name__)


def _author(model: BaseChatModel) -> str:
    """Returns the client, its API and the model's family, as in "ChatAnthropic claude"."""
    family = re.split(r"[-:\d]", name_of(model), maxsplit=1)[0]
    api = "responses" if getattr(model, "use_responses_api", None) else ""
    return " ".join(filter(None, [type(model).__name__, api, family]))


def identity(model: BaseChatModel) -> tuple[object, ...]:
    """Returns a key for the model. Middleware can swap it, and what holds for one says nothing of another."""
    return type(model), name_of(model), getattr(model, "openai_api_base", None)


def unstreamed(model: BaseChatModel, **settings: object) -> BaseChatModel:
    """Returns the model, for a request whose reply is not streamed to the user."""
    return model.model_copy(update={"tags": [*(model.tags or []), "nostream"], **settings})


def prompt_tokens(reply: BaseMessage) -> int:
    return int((getattr(reply, "usage_metadata", None) or {}).get("input_tokens", 0))


def request_size(request: ModelRequest[Any], count: Count = estimate_tokens) -> int:
    return size_of([*filter(None, [request.system_message]), *request.messages], count)


def probe_for(sent: ModelRequest[Any], reply: AIMessage) -> ModelRequest[Any] | None:
    """Returns the same request with no tools.

    If the server counts as many tokens in it, it drops the tools.
    """
    counts_truly = prompt_tokens(reply) > request_size(sent) // 2
    if not (counts_truly and hasattr(sent.model, "openai_api_base")):
        return None
    model = unstreamed(sent.model, disable_streaming=True, streaming=False, max_tokens=1)
    return sent.override(model=model, tools=[], response_format=None)
