"""Fits a long conversation into a model's context, in rare large steps, and keeps the user's instructions.

The stored conversation stays whole. LangChain's SummarizationMiddleware would delete from it, and by default
summarises only the last 4,000 tokens of what it deletes, where an early instruction is not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage

from ..models.errors import ModelError
from .history import ASIDE, is_question, question_text, turn_start
from .messages import Compaction, notes_of, prefixed, suffixed
from .sizes import Count, shortened, size_of, within

SUMMARISE = (
    "Summarise this conversation for the assistant that will go on with it. First list, in the user's own "
    "words, every instruction or preference of the user's that still holds. Then give the main results "
    "with their numbers. Be brief, and reply with the summary alone."
)
_HEADING = "[sandcell] Our conversation so far, in short. What I asked for in it still holds."
_LONGEST_RESULT = 8000
_SHORTEST_RESULT = 250
_ANSWER_CHARS = 300
# Providers limit a request's bytes and pictures, whatever room the context has.
_MAX_FIGURES = 20
_MAX_FIGURE_CHARS = 18_000_000

T = TypeVar("T")
Group = list[AnyMessage]  # a question or a reply, with the results and asides that follow it


def latest(messages: Sequence[AnyMessage]) -> tuple[int, Compaction | None]:
    """Returns the compaction in force, and the index of the first message that came after it."""
    for index in reversed(range(len(messages))):
        if compaction := notes_of(messages[index]).get("compaction"):
            return index, compaction
    return 0, None


def compacted(messages: Sequence[AnyMessage], end: int, compaction: Compaction | None) -> list[AnyMessage]:
    """Returns the messages, with `compaction` applied to those before `end`."""
    if not compaction:
        return list(messages)
    ids = set(compaction["kept"])
    kept = [m for group in _groups(messages[:end]) if _stays(group) or group[0].id in ids for m in group]
    kept = _shortened(kept, compaction["result_chars"])
    if kept:
        add = prefixed if is_question(kept[-1]) else suffixed
        kept[-1] = add(kept[-1], compaction["inventory"])
    if summary := compaction["summary"]:
        at = next((i for i, m in enumerate(kept) if not isinstance(m, SystemMessage)), len(kept))
        kept[at:at] = [HumanMessage(f"{_HEADING}\n\n{summary}", id=ASIDE), AIMessage("OK.", id=ASIDE)]
    return [*kept, *messages[end:]]


@dataclass(frozen=True)
class CompactionPlan:
    """The messages that a compaction keeps, and the material for its summary of the rest."""

    kept: list[str]
    result_chars: int | None
    drops_anything: bool
    summary_tokens: int
    squeezed: bool  # the question leaves the summary less than its usual room
    inventory_tokens: int
    earlier_summary: str
    news: list[str]  # the transcript of the turns that summary does not cover
    questions: list[str]  # all that are dropped

    @property
    def lines(self) -> list[str]:
        return [*filter(None, [self.earlier_summary]), *self.news]


def plan(messages: Sequence[AnyMessage], budget: int, count: Count) -> CompactionPlan:
    """Chooses what to drop: old turns first, then the length of this turn's results, then its oldest steps.

    Raises:
        ModelError: the question and its latest step do not fit.
    """
    end, before = latest(messages)
    gone = {group[0].id for group in _groups(messages[:end])} - set(before["kept"] if before else ())
    budget -= sum(size_of(group, count) for group in _groups(messages) if _stays(group))
    start = turn_start(messages)
    past, turn = (
        [group for group in _groups(part) if not _stays(group) and group[0].id not in gone]
        for part in (messages[:start], messages[start:])
    )

    def size(groups: list[Group], limit: int | None) -> int:
        return size_of(_shortened(_flat(groups), limit), count)

    least = size([*turn[:1], *turn[1:][-1:]], _SHORTEST_RESULT)
    if least > budget:
        raise ModelError(
            f"The question needs about {least:,} tokens, and the model's context has room for "
            f"{max(budget, 0):,}. Share long text as a file, or use a model with a larger context."
        )
    spare = max(budget - least - size_of([HumanMessage(_HEADING), AIMessage("OK.")], count), 0)
    summary_tokens = min(budget // 4, spare * 2 // 3) if start else 0
    inventory_tokens = min(budget // 6, spare // 3)
    # Some room stays free, so that the next requests can extend this one.
    room = least + (spare - summary_tokens - inventory_tokens) * 2 // 3

    limit = None
    steps = len(turn)
    while size(turn, limit) > room and limit != _SHORTEST_RESULT:
        limit = limit // 2 if limit else _LONGEST_RESULT
    sizes = [size([group], limit) for group in turn]
    figures = [figures_in(group) for group in turn]
    left = sum(sizes)
    shown = _flat(figures)
    oldest = 1
    while (left > room or not are_few(shown, share=0.5)) and len(turn) - oldest > 1:
        left -= sizes[oldest]
        del shown[len(figures[0]) : len(figures[0]) + len(figures[oldest])]
        oldest += 1
    del turn[1:oldest]
    first = len(past)
    room -= left
    for index in reversed(range(len(past) if limit is None else 0)):
        if (room := room - size([past[index]], None)) < 0:
            break
        shown += figures_in(past[index])
        if is_question(past[index][0]) and are_few(shown, share=0.5):
            first = index
    kept = [str(group[0].id) for group in (*past[first:], *turn)]
    ids = set(kept)
    dropped = _flat([g for g in _groups(messages[:start]) if g[0].id not in ids and not _stays(g)])
    goes_on = before and not before["rough"]
    return CompactionPlan(
        kept=kept,
        result_chars=limit,
        drops_anything=bool(dropped or gone or len(turn) < steps),
        summary_tokens=summary_tokens,
        squeezed=summary_tokens < budget // 4,
        inventory_tokens=inventory_tokens,
        earlier_summary=before["summary"] if before and goes_on else "",
        news=list(_transcript(_flat(past[:first]) if goes_on else dropped)),
        questions=list(_transcript(list(filter(is_question, dropped)))),
    )


def _transcript(messages: Sequence[AnyMessage]) -> Iterator[str]:
    """Yields the questions word for word, and the start and end of each answer."""
    for message in messages:
        if is_question(message):
            yield f"User: {question_text(message)}"
        elif isinstance(message, AIMessage) and not message.tool_calls and message.id != ASIDE:
            yield f"Assistant: {shortened(message.text, _ANSWER_CHARS)}"


def excerpts(lines: Sequence[str], tokens: int, count: Count) -> str:
    """Returns all the lines, within `tokens` if it is enough to shorten the long ones.

    An instruction is short.
    """
    limit = max(map(len, lines), default=0)
    while count(text := "\n".join(shortened(line, limit) for line in lines)) > tokens and limit > 200:
        limit = limit * 3 // 4
    return text


def portions(lines: Sequence[str], tokens: int, count: Count) -> Iterator[str]:
    """Yields the lines in as few texts as fit `tokens` each."""
    portion: list[str] = []
    used = 0
    for line in (within(line, tokens, count) for line in lines):
        if portion and used + count(line) > tokens:
            yield "\n".join(portion)
            portion = []
            used = 0
        portion.append(line)
        used += count(line) + 1
    if portion:
        yield "\n".join(portion)


def _groups(messages: Sequence[AnyMessage]) -> list[Group]:
    groups: list[Group] = []
    for message in messages:
        if groups and (isinstance(message, ToolMessage) or message.id == ASIDE):
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def _stays(group: Group) -> bool:
    """Says whether a group is never dropped: instructions, and what other middleware added with no id."""
    return isinstance(group[0], SystemMessage) or group[0].id is None


def _flat(groups: Sequence[list[T]]) -> list[T]:
    return [each for group in groups for each in group]


def _shortened(messages: list[AnyMessage], limit: int | None) -> list[AnyMessage]:
    return [
        m.model_copy(update={"content": shortened(m.text, limit)})
        if isinstance(m, ToolMessage) and limit and len(m.text) > limit
        else m
        for m in messages
    ]


def figures_in(messages: Sequence[AnyMessage]) -> list[str]:
    return [figure for message in messages for figure in notes_of(message).get("figures", [])]


def are_few(figures: Sequence[str], share: float = 1) -> bool:
    return len(figures) <= _MAX_FIGURES * share and sum(map(len, figures)) <= _MAX_FIGURE_CHARS * share
