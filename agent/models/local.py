"""The embedded model: SmolLM2 on CTranslate2, in this process, with no key and no server."""

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from pydantic import Field

from sandbox.extras import require

from .errors import ModelError
from .weights import REPOSITORY, converted

_CONTEXT = 8192
_START = "<|im_start|>"
_END = "<|im_end|>"
_ROLES = {"system": "system", "ai": "assistant"}
_leaving = threading.Event()
_generators: weakref.WeakSet[Any] = weakref.WeakSet()


@atexit.register
def _wait_for_generators() -> None:
    """Stops the replies that are still computing, which would crash a Python that is shutting down."""
    _leaving.set()
    try:
        while any(generator.num_active_batches for generator in _generators):
            time.sleep(0.2)
        time.sleep(0.05)  # for the thread that collects its result
    except KeyboardInterrupt:
        os._exit(130)


class ChatLocal(BaseChatModel):
    """The embedded model. It decodes greedily, but samples once it has said the same thing twice."""

    model_name: str
    generator: Any = Field(exclude=True, repr=False)
    tokenizer: Any = Field(exclude=True, repr=False)
    max_tokens: int = 512

    @property
    def _llm_type(self) -> str:
        return "sandcell-local"

    def count_tokens(self, text: str) -> int:
        return len(self._tokens(text))

    def _tokens(self, text: str) -> list[str]:
        return list(self.tokenizer.encode(text.encode(errors="replace").decode()).tokens)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        # The system prompt and the worked examples never change, so their state is computed once.
        fixed: list[str] = []
        prompt: list[str] = []
        for message in messages:
            tokens = [_START, *self._tokens(f"{_ROLES.get(message.type, 'user')}\n{message.text}"), _END]
            is_fixed = not prompt and (message.type == "system" or message.id == "example")
            (fixed if is_fixed else prompt).extend(tokens + self._tokens("\n"))
        prompt += [_START, *self._tokens("assistant\n")]
        read = len(fixed) + len(prompt)
        if read >= _CONTEXT:
            raise ModelError(f"The prompt has {read:,} tokens, and the embedded model takes {_CONTEXT:,}.")

        ids: list[int] = []
        text = ""
        sent = 0
        reason = "length"
        replies = [message.text for message in messages if message.type == "ai"]
        is_stuck = len(replies) > 1 and replies[-1] == replies[-2]
        steps = self.generator.generate_tokens(
            prompt,
            static_prompt=fixed or None,
            max_length=min(self.max_tokens, _CONTEXT - read),
            end_token=_END,
            sampling_topk=20 if is_stuck else 1,
            callback=lambda step: _leaving.is_set(),
        )
        with contextlib.closing(steps):
            for step in steps:
                ids.append(step.token_id)
                text = self.tokenizer.decode(ids).rstrip("\ufffd")  # a character may take several tokens
                ends = [text.index(each) for each in stop or [] if each in text]
                if ends or step.token == _END:
                    text = text[: min(ends, default=None)]
                    reason = "stop"
                    break
                if not any(text.endswith(each[:n]) for each in stop or [] for n in range(1, len(each))):
                    yield ChatGenerationChunk(message=AIMessageChunk(content=text[sent:]))
                    sent = len(text)
        usage = UsageMetadata(input_tokens=read, output_tokens=len(ids), total_tokens=read + len(ids))
        last = AIMessageChunk(
            content=text[sent:], usage_metadata=usage, response_metadata={"finish_reason": reason}
        )
        yield ChatGenerationChunk(message=last)


def load_local(notify: Callable[[str], object], repository: str = REPOSITORY) -> ChatLocal:
    name = repository.rpartition("/")[2]
    try:
        runtime = require("ctranslate2", extra="local")
        tokenizers = require("tokenizers", extra="local")
        notify(
            f"Using {name}, a small model that often errs. For a better one, use --model ollama:qwen3 "
            "or set OPENAI_API_KEY and OPENAI_MODEL_NAME."
        )
        folder = converted(repository, notify)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        generator = runtime.Generator(str(folder), compute_type="int8", intra_threads=min(cores, 8))
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except ImportError as error:
        raise ModelError(
            f"No model is set (--model, OPENAI_API_KEY), and the embedded one cannot run: {error}"
        ) from None
    except Exception as error:  # the hub's client, the disk and the runtime each have their own kinds
        cause = " ".join(str(error).split())[:200]
        raise ModelError(
            f"Cannot load {repository}. It needs 6 GB of disk and, once, huggingface.co or a mirror in "
            f"HF_ENDPOINT. {type(error).__name__}: {cause}"
        ) from error
    _generators.add(generator)
    tokenizer.encode_special_tokens = True  # so that a file which holds "<|im_end|>" cannot end a message
    return ChatLocal(
        model_name=name,
        generator=generator,
        tokenizer=tokenizer,
        profile={"tool_calling": False, "max_input_tokens": _CONTEXT},
    )
