"""Adds news of the sandbox to questions and results. Each piece stays on its message for good."""

from collections.abc import Sequence

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage

from sandbox.descriptions import figures

from ..prompting import briefing, compaction
from ..prompting.history import is_question, question_text, told_in, turn_start
from ..prompting.messages import MessageNotes, joined, noted, notes_of, without_notes
from .marks import mark_for
from .session import AgentSession

_NO_FILES = "The working directory is now empty."
_MAX_FIGURES = 4


def question_to_brief(messages: Sequence[AnyMessage], session: AgentSession) -> int | None:
    """Returns the index of the latest question, unless it has its preface."""
    if not messages or not is_question(messages[start := turn_start(messages)]):
        return None
    notes = notes_of(messages[start])
    is_stale = notes.get("sandbox_id") != session.id or session.warning not in notes.get("preface", "")
    return start if "preface" not in notes or (is_stale and start == len(messages) - 1) else None


def with_preface(messages: Sequence[AnyMessage], index: int, session: AgentSession) -> AnyMessage:
    """Returns the question with a preface: the date and the files, if they have changed.

    They are not in the system prompt because they change, and what files hold is not ours to vouch for.
    """
    earlier = messages[:index]
    told = told_in(earlier[compaction.latest(earlier)[0] :])
    date = briefing.today()
    files, cells = session.briefing.before(question_text(messages[index]))
    lines = [session.warning]
    notes = MessageNotes(sandbox_id=session.id)
    if date != told.get("date"):
        notes["date"] = date
        lines.append(date)
    if files != told.get("files", ""):
        notes["files"] = files
        lines.append(files or _NO_FILES)
    if cells:
        notes["cells"] = cells
        lines.append(cells)
    notes["preface"] = "\n".join(filter(None, lines))
    return noted(without_notes(messages[index]), **notes)


def annotated_result(
    result: ToolMessage, messages: Sequence[AnyMessage], session: AgentSession
) -> ToolMessage:
    """Adds to a tool's result its status, sandbox, state and, for a model that sees, figures."""
    result.artifact["sandbox_id"] = session.id
    result.status = "success" if result.artifact["status"] == "ok" else "error"
    result.content = joined(session.notice, result.content, "\n")
    session.notice = ""
    reply = next((m for m in reversed(messages) if isinstance(m, AIMessage)), result)
    drawn = [path for path in result.artifact["files"] if path.endswith(".png")][-_MAX_FIGURES:]
    if drawn and notes_of(reply).get("sees_figures"):
        shown, remarks = figures.fitted(session.lease.open(), drawn)
        result.content = joined(result.content, "\n".join(remarks), "\n")
        # The file may be overwritten, and must be sent as it was.
        result = noted(result, figures=[picture.base64 for picture in shown])
    return noted(result, mark=mark_for(session.end_step()))  # last, as all else would wait for the save
