import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from scripted import Reply, ScriptedModel, ScriptedServer, call

from sandbox.agent import ModelError, create_sandbox_agent, load_model
from sandbox.agent.events import Answer, Call, Output, Step, Text, run_turn


def test_a_turn_is_prose_then_each_call_with_its_output_and_step_then_the_answer(any_box):
    def shout(word: str) -> str:
        """Shouts."""
        return word.upper()

    calls = [("python", {"code": "print(1)"}), ("shout", {"word": "a"}), ("terminal", {"command": "rm x"})]
    model = ScriptedModel([Reply("Hm.", calls), "It is one."])
    events = list(run_turn(create_sandbox_agent(model, [shout], sandbox=any_box), "question"))
    assert "".join(event.text for event in events if isinstance(event, Text)) == "Hm.It is one."
    assert "".join(event.text for event in events if isinstance(event, Output)) == "1\n"
    *steps, refusal, answer = [event for event in events if not isinstance(event, Text | Output)]
    assert steps == [
        Call("python", "print(1)"),
        Step("python", "print(1)", "ok", "1"),
        Call("shout", '{"word": "a"}'),
        Step("shout", '{"word": "a"}', "ok", "A"),
        Call("terminal", "rm x"),
    ]
    assert (refusal.status, answer) == ("denied", Answer("It is one."))


def test_a_reply_too_long_to_read_again_at_each_token_is_streamed_whole_and_before_its_call(any_box):
    prose = "\n".join(f"Item {n} is as expected." for n in range(300))
    model = ScriptedModel([Reply(prose, [("python", {"code": "1"})]), f"Final Answer: {prose}"])
    events = list(run_turn(create_sandbox_agent(model, sandbox=any_box), "question"))
    middle = events.index(Call("python", "1"))
    for half in events[:middle], events[middle:]:
        assert "".join(event.text for event in half if isinstance(event, Text)) == prose


def test_the_answer_is_incomplete_at_the_step_limit(any_box):
    agent = create_sandbox_agent(ScriptedModel([call("python", code="1")] * 2), sandbox=any_box, max_steps=1)
    *_, answer = run_turn(agent, "question")
    assert not answer.complete and "step limit" in answer.text


def test_closing_the_turn_stops_the_step_and_the_next_turn_is_valid(any_box):
    slow = "import time\nx = 1\nprint('started', flush=True)\ntime.sleep(20)\nx = 2"
    first = Reply(calls=[("python", {"code": slow}), ("python", {"code": "x = 3"})])
    model = ScriptedModel([first, call("python", code="x"), "one"])
    agent = create_sandbox_agent(model, sandbox=any_box, checkpointer=InMemorySaver())
    events = run_turn(agent, "first")
    next(event for event in events if isinstance(event, Output))
    events.close()
    assert Step("python", "x", "ok", "1") in list(run_turn(agent, "second"))
    assert [message.type for message in model.seen[1]] == ["system", "human", "ai", "tool", "tool", "human"]


def test_a_question_that_got_no_reply_is_not_merged_into_the_next(any_box):
    def fail(messages):
        raise RuntimeError

    model = ScriptedModel([fail, "two", "three"])
    agent = create_sandbox_agent(model, protocol="text", sandbox=any_box, checkpointer=InMemorySaver())
    with pytest.raises(ModelError):
        list(run_turn(agent, "first"))
    for question in "second", "third":
        list(run_turn(agent, question))
    first, stopped, *rest = (message.text for message in model.seen[-1][-5:])
    assert (first.rpartition("\n")[2], "stopped" in stopped, rest) == (
        "first",
        True,
        ["second", "two", "third"],
    )


def test_a_reply_that_comes_after_the_turn_was_stopped_runs_nothing(any_box):
    release, workers = threading.Event(), []

    class Slow(ScriptedModel):
        def _stream(self, *args, **kwargs):
            workers.append(threading.current_thread())
            chunks = super()._stream(*args, **kwargs)
            yield next(chunks)
            release.wait(20)
            yield from chunks

    model = Slow([Reply("Let me.", [("python", {"code": "open('ran', 'w')"})]), "done"])
    events = run_turn(create_sandbox_agent(model, sandbox=any_box), "question")
    assert next(events) == Text("Let")
    events.close()
    release.set()
    workers[0].join(20)
    assert not any_box.list_files() and len(model.seen) == 1


def test_approval_is_asked_on_the_iterating_thread_after_the_call_is_shown(any_backend):
    seen = []

    def approve(approval):
        seen.append((approval.input, threading.current_thread()))
        return "2 + 2"

    agent = create_sandbox_agent(
        ScriptedModel([call("python", code="1"), "4"]), backend=any_backend, approve_all=True
    )
    for event in run_turn(agent, "question", approve=approve):
        seen.append(event)
    assert seen[:2] == [Call("python", "1"), ("1", threading.current_thread())]
    assert seen[2].observation.startswith("4")


def test_ctrl_c_at_the_approval_means_no_and_ends_the_turn(any_backend):
    def approve(approval):
        raise KeyboardInterrupt

    model = ScriptedModel([call("python", code="x = 1"), call("python", code="x"), "none"])
    agent = create_sandbox_agent(model, backend=any_backend, approve_all=True, checkpointer=InMemorySaver())
    with pytest.raises(KeyboardInterrupt):
        list(run_turn(agent, "first", approve=approve))
    (step,) = (
        event for event in run_turn(agent, "second", approve=lambda _: True) if isinstance(event, Step)
    )
    assert "NameError" in step.observation


def test_a_failure_of_the_model_comes_out_of_the_iterator(any_box):
    with ScriptedServer([]) as server, pytest.raises(ModelError, match="HTTP 400"):
        list(
            run_turn(create_sandbox_agent(load_model("m", base_url=server.url), sandbox=any_box), "question")
        )
