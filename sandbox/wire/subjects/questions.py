"""What running code asks of the host, and the host's answers."""

from collections.abc import Sequence

from .base import Done, Message
from .calls import Trust


class CheckCommand(Message):
    """Asks the policy about a command. Answered by Allowed or Refused."""

    words: str | Sequence[str]  # a command line, or a program and its arguments
    expanded: bool = False  # a running script asks, with one program's final words


VALUE_PIECE = 1_000_000  # bytes; a server takes no less than 1 MB in a request
SMALL_ARGUMENTS = 1 << 16
PIECES_AHEAD = 4  # the questions that one caller may have open


class CallFunction(Message):
    """Calls a host function. Answered by PieceWanted, Returned, Raised or Refused.

    Its payload is the arguments, if they are small. `wire/values` has their form.
    """

    name: str
    size: int  # of the arguments


class AboutCall(Message):
    call: int  # the ticket of the CallFunction


class PieceWanted(AboutCall):
    """The host is ready for a PutPiece."""


class PutPiece(AboutCall):
    """Sends the next piece of the arguments, as its payload. Answered as CallFunction is."""


class GetPiece(AboutCall):
    """Asks for the next piece of the result. Answered by Done, with that piece as its payload."""


class EndCall(AboutCall):
    """Says that no more is wanted of a result that has several pieces. Answered by Done."""


class CheckFunction(Message):
    """Asks a client whether its server's own function may be called. Answered by Allowed or Refused."""

    name: str
    arguments: str  # as a person is shown them


class Allowed(Message):
    script: str
    checks_later: bool = False
    trust: Trust = "rules"


class Returned(AboutCall):
    """Says that the function has returned. Its payload is the first piece of the result."""

    size: int


class Raised(Message):
    error: str
    lacks_library: bool = False  # so nothing ran, and the arguments may be sent in another form
    stops_the_snippet: bool = False  # it is no failure


class Refused(Message):
    reason: str


class PutBlock(Message):
    """Stores the next block of the variables that are being saved, which is its payload."""

    number: int  # after those that are known. If the save begins again, so do the numbers
    fingerprint: str = ""  # by which a later save can name it
    is_mappable: bool = False  # it is part of a buffer that a twin could map


class GetBlock(Message):
    """Asks for a block of the saved variables. Answered by Done, with the block as its payload."""

    number: int


FunctionQuestion = CallFunction | PutPiece | GetPiece | EndCall
QuestionBody = CheckCommand | CheckFunction | FunctionQuestion | PutBlock | GetBlock
AnswerBody = Allowed | PieceWanted | Returned | Raised | Refused | Done


class Question(Message):
    """Carries a question from the running call to the host, with its body's payload."""

    ticket: int
    body: QuestionBody


class HostAnswer(Message):
    """Carries the host's answer to the Question with the same ticket, with its body's payload."""

    ticket: int
    body: AnswerBody
