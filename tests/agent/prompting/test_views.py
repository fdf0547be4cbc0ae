"""A request builds on what was worked out for the one before, and is the same as if it did not."""

import itertools
import random

import pytest
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from scripted import ScriptedModel, call

from sandbox.agent.prompting import history
from sandbox.agent.prompting.messages import noted
from sandbox.agent.prompting.sizes import estimate_tokens
from sandbox.agent.prompting.views import BriefedMessages


def whole(messages):
    return "\n".join(f"{message.text} {getattr(message, 'tool_calls', '')}" for message in messages)


@pytest.mark.parametrize("protocol", ["native", "text"])
def test_a_long_turn_measures_each_message_once(ask, protocol):
    counted = []

    class Counting(ScriptedModel):
        def count_tokens(self, text):
            counted.append(text)
            return estimate_tokens(text)

    model = Counting([*(call("python", code=f"{n} + 1000") for n in range(30)), "done"])
    assert ask(model, protocol=protocol, max_steps=40)[-1].text == "done"
    assert counted.count("1003") == 1 and "1029" in whole(model.seen[-1])


@pytest.mark.parametrize("protocol", ["native", "text"])
@pytest.mark.parametrize("how", ["content", "arguments", "copy"])
def test_what_middleware_takes_out_of_an_old_message_is_not_sent_again(ask, protocol, how):
    @wrap_model_call
    def redact(request, handler):
        messages = list(request.messages)
        if len(messages) > 5 and how == "content":
            messages[2].content = "hidden"
        elif len(messages) > 5 and how == "arguments":
            messages[1].tool_calls[0]["args"]["code"] = "hidden"
        elif len(messages) > 5:
            messages[2] = messages[2].model_copy(update={"content": "hidden"})
        return handler(request.override(messages=messages))

    def reply(messages):
        sent.append(whole(messages))
        return call("python", code=f"{8 - len(sent)} * 1111") if len(sent) < 4 else "done"

    sent = []
    ask(ScriptedModel([reply] * 4), protocol=protocol, middleware=[redact])
    secret = "7 * 1111" if how == "arguments" else "7777"
    assert [secret in request for request in sent] == [False, True, True, False]


def test_what_middleware_adds_to_the_question_in_place_does_not_pile_up(ask):
    @wrap_model_call
    def remind(request, handler):
        request.messages[0].content += " Be brief."
        return handler(request)

    model = ScriptedModel([*(call("python", code=str(n)) for n in range(3)), "done"])
    ask(model, middleware=[remind])
    assert [whole(seen).count("Be brief.") for seen in model.seen] == [1] * 4


def test_any_conversation_is_briefed_piece_by_piece_as_it_is_at_once():
    chance, ids = random.Random(1), itertools.count()

    def any_message(number):
        calls = [{"name": "python", "args": {}, "id": str(n)} for n in range(chance.randrange(3))]
        result = ToolMessage(f"result {number}", tool_call_id=chance.choice("01"))
        return chance.choice(
            [
                noted(HumanMessage(f"question {number}"), preface="Today", opens_run=chance.random() < 0.7),
                AIMessage(f"reply {number}", tool_calls=calls),
                noted(result, figures=["AAAA"] * chance.randrange(2)),
            ]
        )

    messages, briefed = [], BriefedMessages()
    for _ in range(300):
        if chance.random() < 0.1:
            del messages[chance.randrange(len(messages) + 1) :]
        messages.append(any_message(next(ids)))
        with_figures = chance.random() < 0.9
        assert briefed.of(messages, with_figures) == history.briefed(messages, with_figures)
