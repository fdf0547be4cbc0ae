"""What running code asks of the host, and the host's answers."""

from collections.abc import Sequence

from .base import Done, Message
from .calls import Trust


class CheckCommand(Message):
    """Asks the policy about a command. Answered by Allowed or Refused."""

    words: str | Sequence[str]  # a command line, or a program and its arguments
    expanded: bool = False  # a running script asks, with one program's final words


class CallFunction(Message):
    """Calls a host function. Answered by Returned, Raised or Refused."""

    name: str
    arguments: str  # a JSON object with "args" and "kwargs"


class Allowed(Message):
    script: str
    checks_later: bool = False
    trust: Trust = "rules"


class Returned(Message):
    value: str  # JSON


class Raised(Message):
    error: str


class Refused(Message):
    reason: str


class PutBlock(Message):
    """Stores the next block of the variables that are being saved, which is its payload."""

    number: int  # from 0. If the save begins again, so do the numbers


class GetBlock(Message):
    """Asks for a block of the saved variables. Answered by Done, with the block as its payload."""

    number: int


QuestionBody = CheckCommand | CallFunction | PutBlock | GetBlock
AnswerBody = Allowed | Returned | Raised | Refused | Done


class Question(Message):
    """Carries a question from the running call to the host, with its body's payload."""

    ticket: int
    body: QuestionBody


class HostAnswer(Message, sent_as="Answer"):
    """Carries the host's answer to the Question with the same ticket, with its body's payload."""

    ticket: int
    body: AnswerBody
