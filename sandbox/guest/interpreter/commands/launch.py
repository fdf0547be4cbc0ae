"""One command that a snippet starts: what to run for it, and a thread that passes on its questions."""

import _thread
from typing import Self

from ....wire.messages import CheckCommand, Message, Refused
from ...linux import bash
from ..questions import Denied, checked


class Launch:
    """One checked command. Start bash inside a `with`; if there are `fds`, give it them and a process group.

    Raises:
        Denied: the policy refuses the command beforehand.
    """

    def __init__(self, words: str | list[str], environment: dict[str, str], own: dict[str, str]) -> None:
        allowed = checked(CheckCommand(words=words))
        self._questions = bash.CheckSockets() if allowed.checks_later else None
        self._refusal = ""
        self.fds = [socket.fileno() for socket in self._questions.theirs] if self._questions else []
        script = bash.CheckSockets.prelude(*self.fds) + allowed.script if self.fds else allowed.script
        self.arguments, self.environment = bash.command_line(script, environment, allowed.trust, own)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if questions := self._questions:
            for socket in questions.theirs:
                socket.close()
            _thread.start_new_thread(self._serve, (questions,))

    def raise_refusal(self) -> None:
        if self._refusal:
            raise Denied(self._refusal)

    def _serve(self, questions: bash.CheckSockets) -> None:
        try:
            questions.ours.settimeout(None)  # a snippet may have set a default
            while data := questions.ours.recv(1 << 16):
                if not self._refusal and (question := questions.hear(data)):
                    questions.ours.sendall(questions.reply(self._answer(question)))
        except (OSError, EOFError):
            pass  # with its socket closed, the script ends itself
        finally:
            questions.close()

    def _answer(self, question: CheckCommand | Refused) -> Message:
        try:
            if isinstance(question, CheckCommand):
                return checked(question)
            self._refusal = question.reason
        except Denied as refusal:
            self._refusal = str(refusal)
        return Refused(reason=self._refusal)
