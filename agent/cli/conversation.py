"""The conversation behind `sandcell ask` and `sandcell chat`."""

import uuid
from argparse import Namespace
from contextlib import closing
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langgraph.checkpoint.memory import InMemorySaver

from sandbox import Approval

from ..events import Answer, Call, Output, Step, Text, run_turn
from ..graph import create_sandbox_agent
from ..models import load_model
from ..models.errors import ModelError
from .display import Screen, TurnView
from .report import CommandError, note
from .workspace import Workspace, approve

_STEP_KEYS = ("tool", "input", "status", "observation", "files")


class Usage(BaseCallbackHandler):
    """Adds up the tokens of every request, also those whose replies are not kept, such as a summary's."""

    def __init__(self) -> None:
        self.tokens: dict[str, int] | None = None  # None for as long as the server has reported none

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        reply = getattr(response.generations[0][0], "message", None)
        if used := getattr(reply, "usage_metadata", None):
            keys = "input_tokens", "output_tokens", "total_tokens"
            self.tokens = {key: (self.tokens or {}).get(key, 0) + used[key] for key in keys}


class Conversation:
    def __init__(
        self, arguments: Namespace, workspace: Workspace, screen: Screen, markdown: bool = False
    ) -> None:
        self.workspace = workspace
        self.steps: list[dict[str, Any]] = []  # Of the last question.
        self.usage = Usage()
        self._screen, self._markdown = screen, markdown
        self._thread = uuid.uuid4().hex
        try:
            model = load_model(
                arguments.model,
                base_url=arguments.base_url,
                api_key=arguments.api_key,
                extra_body=arguments.extra_body,
                notify=note,
            )
        except ModelError as error:
            raise CommandError(error) from error
        model.callbacks = [self.usage]
        self._agent = create_sandbox_agent(
            model,
            protocol=arguments.protocol,
            sandbox=workspace.box,
            system_prompt=arguments.system,
            context_tokens=arguments.context_tokens,
            checkpointer=InMemorySaver(),
            **({"max_steps": arguments.max_steps} if arguments.max_steps else {}),
        )

    def reset(self) -> None:
        self.workspace.box.reset()
        self._thread = uuid.uuid4().hex

    def ask(self, question: str) -> Answer:
        """Show one turn as it happens. CommandError if the model fails."""
        view = TurnView(self._screen, self._markdown)
        self.steps = []

        def ask_approval(request: Approval) -> bool | str:
            view.settle()
            return approve(request)

        try:
            view.wait("thinking")
            with closing(
                run_turn(self._agent, question, thread_id=self._thread, approve=ask_approval)
            ) as events:
                for event in events:
                    match event:
                        case Text(text):
                            view.prose(text)
                        case Call(tool, source):
                            view.call(tool, source)
                            view.wait("running")
                        case Output(text):
                            view.output(text)
                        case Step():
                            self.steps.append({key: getattr(event, key) for key in _STEP_KEYS})
                            view.step(event.status, event.observation, event.cut)
                            view.wait("thinking")
                        case Answer():
                            answer = event
            view.answer(answer.text)
        except ModelError as error:
            raise CommandError(error) from error
        finally:
            view.settle()
        if not answer.complete:
            remedy = (
                "try again, or ask for less at a time" if answer.cut_off else "--max-steps allows more steps"
            )
            note(f"stopped before the answer was complete; {remedy}")
        return answer
