"""One step of the agent, which can take several requests: a summary, a probe, another try."""

import logging
from dataclasses import dataclass, replace
from typing import Literal

from langchain.agents.structured_output import StructuredOutputValidationError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from pydantic import ValidationError

from ..models.errors import ModelError, explain, is_refusal, overflows_context, rejects_tools
from ..prompting import compaction, history
from ..prompting.briefing import Briefing
from ..prompting.messages import Compaction, noted, notes_of
from ..prompting.portable import with_sendable_text
from ..prompting.sizes import within
from ..prompting.views import ConversationView, ShownMessages
from .corrections import FILTERED, cut_off_reason, endings, unread
from .evidence import ModelEvidence, probe_for, prompt_tokens, request_size, unstreamed
from .preamble import Preamble
from .recovery import Recovery
from .replies import BAD_JSON, without_reasoning
from .responses import Response, at_step_limit, has_calls, interpreted, is_only_a_call, reply_of
from .steps import Request, Steps

Protocol = Literal["auto", "native", "text"]
_log = logging.getLogger("sandcell")


@dataclass
class ModelExchange:
    request: Request
    protocol: Protocol
    max_steps: int
    evidence: ModelEvidence
    briefing: Briefing
    preamble: Preamble
    view: ConversationView
    may_lose: bool = True  # whether pictures and turns may be left out

    def __post_init__(self) -> None:
        self._format = self.preamble.format
        self._messages = self.view.messages
        self._tools = self.preamble.arguments
        self._shown = self.view.shown
        self._compaction: Compaction | None = None  # one that this step made
        self._context = self.evidence.context
        self._in_text = self._starts_in_text()
        self._recovery = Recovery(self._messages, self.may_lose)

    def run(self) -> Steps[Response]:
        response = yield from self._response()
        try:
            was_needless = yield from self._recovery.was_needless(response)
        except ModelError:
            raise
        except Exception as error:
            raise explain(error, self.request.model) from None
        if was_needless:
            return (yield from replace(self, may_lose=False).run())
        self.evidence.context = min(self.evidence.context, self._context)
        if self._format:
            response = self._format.applied(response, self._in_text, self._tools)
        # Counted from the messages, because LangChain's own counter starts again at each approval.
        turn = self.request.state["messages"][history.turn_start(self.request.state["messages"]) :]
        goes_on = has_calls(reply_of(response)) and response.structured_response is None
        if goes_on and history.count_replies(turn) >= self.max_steps:
            response = at_step_limit(reply_of(response), turn, self.max_steps)
        if self._in_text:
            response.result[0] = noted(response.result[0], in_text_with=self.evidence.name)
        response.result[0] = noted(response.result[0], written_by=self.evidence.author)
        if self._recovery.keep(response) and self._compaction:
            response.result[0] = noted(response.result[0], compaction=self._compaction)
        return response

    def _starts_in_text(self) -> bool:
        if self.protocol != "auto":
            return self.protocol == "text"
        replies = (m for m in reversed(self._messages) if isinstance(m, AIMessage) and m.response_metadata)
        last = next(replies, None)  # one with no metadata is not the model's
        was_in_text = last is not None and notes_of(last).get("in_text_with") == self.evidence.name
        return was_in_text or self.evidence.sees_tools is False

    def _response(self) -> Steps[Response]:
        may_try_again = True
        while True:
            sent = yield from self._fitted()
            try:
                reply = with_sendable_text(reply_of((yield sent)))
            except StructuredOutputValidationError as error:
                reply = with_sendable_text(error.ai_message)
            except ModelError:
                raise
            except Exception as error:
                if isinstance(error, ValidationError) and "tool_calls" in str(error):
                    # LangChain raises on arguments that are JSON but no object, such as JSON encoded twice.
                    return unread(AIMessage(""), BAD_JSON)
                if self._adapted_to(error, sent):
                    continue
                raise explain(error, sent.model) from None  # the cause may quote the key
            if endings(reply) & FILTERED and self._adapted_to_refusal(sent):
                continue
            if cut_off_reason(reply) == "error" and not (reply.text.strip() or has_calls(reply)):
                if not may_try_again:
                    why = ", ".join(sorted(endings(reply)))
                    raise ModelError(f"The model's server ended its reply with nothing ({why}). Try again.")
                may_try_again = False
                continue
            if has_calls(reply) and not self._in_text:
                self.evidence.learn(True, "it called one")
            elif self.protocol == "auto" and not self._in_text and self.evidence.sees_tools is None:
                is_call = is_only_a_call(reply, self._tools)
                self._in_text = yield from self._needs_text(sent, reply, is_call)
                if self._in_text and not is_call:  # it answered without knowing that it can run code
                    continue
            return interpreted(reply, self._tools, self._in_text, self.request.state["messages"])

    def _adapted_to(self, error: Exception, sent: Request) -> bool:
        """Says whether the request is worth making again, in another form."""
        if self.protocol == "auto" and not self._in_text and rejects_tools(error):
            self.evidence.learn(False, "the server refused them")
            self._in_text = True
            return True
        if self._recovery.adapts_to(error, sent):
            self._show_less()
            return True
        if not overflows_context(error):
            return is_refusal(error) and self._adapted_to_refusal(sent)
        self._context = min(self._context, request_size(sent, self.evidence.count)) * 3 // 4
        if len(sent.messages) > 1 and self._context > self.evidence.stated_context // 32:
            return True
        self._context = self.evidence.context  # so its size explains nothing
        return self._adapted_to_refusal(sent)

    def _adapted_to_refusal(self, sent: Request) -> bool:
        if adapts := self._recovery.adapts_to_refusal(sent):
            self._show_less()
        return adapts

    def _show_less(self) -> None:
        """Goes on with the messages that the recovery has left."""
        self._messages = messages = list(self._recovery.messages)
        if "turns" in self._recovery.omissions:
            self._compaction = None  # its summary quotes them
        end, current = (len(messages), self._compaction) if self._compaction else compaction.latest(messages)
        self._shown = ShownMessages(compaction.compacted(messages, end, current), self.evidence.count)

    def _needs_text(self, sent: Request, reply: AIMessage, is_call: bool) -> Steps[bool]:
        """Finds out whether the server dropped the tools, after a reply with no native call."""
        if not (probe := probe_for(sent, reply)):
            return is_call  # which speaks for this conversation alone
        try:
            without_tools = prompt_tokens(reply_of((yield probe)))
        except Exception as error:
            _log.debug(
                "The probe for dropped tools failed, which shows nothing: %s", explain(error, sent.model)
            )
            return False
        if without_tools:
            self.evidence.learn(
                without_tools != prompt_tokens(reply), "the server's count of tokens shows it"
            )
        return self.evidence.sees_tools is False

    def _fitted(self) -> Steps[Request]:
        """Returns the request in the protocol's form, within the context."""
        request = self.request
        has_pandas = "pandas" in self.briefing.packages
        opening = self.preamble.opening(self._in_text, has_pandas, self._context, self.evidence.count)
        room_to_reply = min(self._context // 6, 4000)
        shown = yield from self._within(self._context - room_to_reply - opening.tokens)
        messages = [*opening.examples, *shown.in_form(self._in_text)]
        if self._in_text:
            return request.override(
                system_message=opening.system,
                messages=messages,
                tools=[],
                response_format=None,
                model_settings={"stop": ["\nObservation:"], **request.model_settings},
            )
        return request.override(
            system_message=opening.system,
            messages=messages,
            tools=[*request.tools, *self.preamble.answer_tools],
            response_format=self._format.by_provider if self._format else None,
        )

    def _within(self, budget: int) -> Steps[ShownMessages]:
        count = self.evidence.count
        messages = self._messages
        end = self.view.end
        current = self.view.compaction
        if self._recovery.omissions:
            end, current = compaction.latest(messages)
        can_be_improved = current and current["rough"] and history.turn_start(messages) > end
        if self._shown.fits(budget) and (self._compaction or not can_be_improved):
            return self._shown
        plan = compaction.plan(messages, budget, count)
        summary = yield from self._summary(plan, budget)
        if rough := summary is None:
            summary = within(
                compaction.excerpts(plan.lines, plan.summary_tokens, count), plan.summary_tokens, count
            )
        inventory = ""
        if plan.drops_anything:
            told = history.told_in([message for message in messages if message.id in plan.kept])
            inventory = yield lambda: self.briefing.inventory(told, plan.inventory_tokens, count)
        _log.debug("Compacted the conversation to fit %d tokens", budget)
        self._compaction = Compaction(
            kept=plan.kept,
            summary=summary or "",
            rough=rough,
            result_chars=plan.result_chars,
            inventory=inventory,
        )
        self._shown = ShownMessages(compaction.compacted(messages, len(messages), self._compaction), count)
        return self._shown

    def _summary(self, plan: compaction.CompactionPlan, budget: int) -> Steps[str | None]:
        """Summarises old turns: in the user's own words while they fit, as a model can lose any of them.

        None if no proper summary is to be had for now.
        """
        count = self.evidence.count
        room = plan.summary_tokens
        if count(quoted := "\n".join(plan.lines)) <= room:
            return quoted
        # After a refusal for length, the context's size is a guess, and a summary's request may not fit it.
        if plan.squeezed or not plan.news or self._context < self.evidence.context:
            return None
        summary = plan.earlier_summary
        for portion in compaction.portions(plan.news, budget - room, count):
            asked = self.request.override(
                model=unstreamed(self.request.model),
                system_message=SystemMessage(compaction.SUMMARISE),
                messages=[HumanMessage(f"{summary}\n{portion}".strip())],
                tools=[],
                response_format=None,
            )
            try:
                reply = with_sendable_text(reply_of((yield asked)))
            except ModelError:
                raise
            except Exception as error:
                if overflows_context(error) or is_refusal(error):
                    return None
                raise explain(error, asked.model) from None
            if cut_off_reason(reply) == "error" or not (written := without_reasoning(reply.text).strip()):
                return None
            summary = within(written, room * 2 // 3, count)
        # All of the questions or none: a selection could keep an instruction and miss its withdrawal.
        both = f"{summary}\n\n{compaction.excerpts(plan.questions, room - count(summary) - 2, count)}"
        return both if count(both) <= room else summary
