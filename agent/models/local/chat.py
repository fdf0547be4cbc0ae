"""The embedded model as a LangChain chat model."""

import atexit
import contextlib
import os
import queue
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langgraph.config import get_stream_writer
from pydantic import Field

from ..errors import ModelError

_START = "<|im_start|>"
_END = "<|im_end|>"
_ROLES = {"system": "system", "ai": "assistant"}
_WHEN_STUCK = 1.0  # a temperature
_LOOP_REPEATS = 4
_LOOP_TOKENS = 80  # so that a short row of zeros is no loop
_computing = threading.Lock()  # one reply at a time, as each takes every core
_leaving = threading.Event()


@atexit.register
def _stop_computing() -> None:
    """Stops a reply that is still computing, which would crash a Python that is shutting down."""
    _leaving.set()
    try:
        with _computing:
            pass
    except KeyboardInterrupt:
        os._exit(130)


@dataclass(frozen=True)
class _Unread:
    """How many tokens of the prompt are left to read."""

    tokens: int


class ChatLocal(BaseChatModel):
    """The embedded model. With no temperature it samples only once it has said the same thing twice."""

    model_name: str
    decoder: Any = Field(exclude=True, repr=False)
    tokenizer: Any = Field(exclude=True, repr=False)
    max_tokens: int = 512
    temperature: float = Field(default=0, ge=0)

    @property
    def _llm_type(self) -> str:
        return "sandcell-local"

    def count_tokens(self, text: str) -> int:
        return len(self._tokens(text))

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text.encode(errors="replace").decode()).ids)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop, **kwargs))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        prompt, opening = self._prompt(messages)
        if len(prompt) >= self.decoder.context:
            most = self.decoder.context
            raise ModelError(f"The prompt has {len(prompt):,} tokens, and the embedded model takes {most:,}.")
        replies = [message.text for message in messages if message.type == "ai"]
        is_stuck = len(replies) > 1 and replies[-1] == replies[-2]
        temperature = kwargs.get("temperature", self.temperature) or (_WHEN_STUCK if is_stuck else 0)
        max_tokens = kwargs.get("max_tokens") or self.max_tokens

        stop = stop or []
        tokens: list[int] = []
        text = ""
        sent = 0
        reason = "length"
        to_read = 0
        with contextlib.closing(_in_turn(self._reply(prompt, opening, temperature, max_tokens))) as steps:
            for step in steps:
                if isinstance(step, _Unread):
                    to_read = max(to_read, step.tokens)
                    _tell_progress(to_read - step.tokens, to_read)
                    yield ChatGenerationChunk(message=AIMessageChunk(content=""))  # a chance to cancel
                    continue
                tokens.append(step)
                text = self.tokenizer.decode(tokens).rstrip("\ufffd")  # a character may take several tokens
                ends = [text.index(each) for each in stop if each in text]
                if ends or step == self.tokenizer.token_to_id(_END):
                    text = text[: min(ends, default=None)]
                    reason = "stop"
                    break
                if not any(text.endswith(each[:n]) for each in stop for n in range(1, len(each))):
                    yield ChatGenerationChunk(message=AIMessageChunk(content=text[sent:]))
                    sent = len(text)
        usage = UsageMetadata(
            input_tokens=len(prompt), output_tokens=len(tokens), total_tokens=len(prompt) + len(tokens)
        )
        last = AIMessageChunk(
            content=text[sent:], usage_metadata=usage, response_metadata={"finish_reason": reason}
        )
        yield ChatGenerationChunk(message=last)

    def _prompt(self, messages: list[BaseMessage]) -> tuple[list[int], int]:
        """Returns the prompt's tokens, and how many are its opening: the system prompt and the examples."""
        start, end = map(self.tokenizer.token_to_id, (_START, _END))
        prompt: list[int] = []
        opening = 0
        for message in messages:
            is_opening = opening == len(prompt) and (message.type == "system" or message.id == "example")
            role = _ROLES.get(message.type, "user")
            prompt += [start, *self._tokens(f"{role}\n{message.text}"), end, *self._tokens("\n")]
            if is_opening:
                opening = len(prompt)
        return [*prompt, start, *self._tokens("assistant\n")], opening

    def _reply(
        self, prompt: list[int], opening: int, temperature: float, max_tokens: int
    ) -> Iterator[_Unread | int]:
        """Reads the prompt, then yields the reply's tokens until it ends, loops or reaches `max_tokens`."""
        yield from map(_Unread, self.decoder.read(prompt, opening))
        end = self.tokenizer.token_to_id(_END)
        tokens: list[int] = []
        for token in self.decoder.write(prompt, temperature):
            yield token
            tokens.append(token)
            if token == end or len(tokens) >= max_tokens or is_looping(tokens):
                return


def is_looping(tokens: list[int]) -> bool:
    """Says whether the tokens end in the same run, repeated many times."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        length = max(period * _LOOP_REPEATS, _LOOP_TOKENS)
        if length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]:
            return True
    return False


def _in_turn(work: Iterator[_Unread | int]) -> Generator[_Unread | int, None, None]:
    """Does the work on a thread of its own, so that a stream which nobody finishes holds up no other."""
    items: queue.SimpleQueue[_Unread | int | Exception | None] = queue.SimpleQueue()
    closed = threading.Event()

    def compute() -> None:
        try:
            with _computing:
                while not (closed.is_set() or _leaving.is_set()) and (item := next(work, None)) is not None:
                    items.put(item)
        except Exception as error:
            items.put(error)
        items.put(None)

    threading.Thread(target=compute, name="sandcell-model", daemon=True).start()
    try:
        for item in iter(items.get, None):
            if isinstance(item, Exception):
                raise ModelError(f"The embedded model failed: {' '.join(str(item).split())[:200]}") from item
            yield item
    finally:
        closed.set()


def _tell_progress(done: int, total: int) -> None:
    with contextlib.suppress(RuntimeError, KeyError):  # outside a graph there is nobody to tell
        get_stream_writer()({"type": "model_reading", "done": done, "total": total})
