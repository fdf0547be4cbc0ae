"""Over real HTTP, against a scripted server on loopback."""

import socket
import traceback
from pathlib import Path

import pytest
from langchain_core.language_models import BaseChatModel
from scripted import Fault, Reply, ScriptedServer, call

from sandbox.agent import ModelError, create_sandbox_agent, load_model
from sandbox.agent.events import Answer, Step, run_turn

KEY = "sk-canary-0123456789"


@pytest.fixture(params=["whole", "streamed"])
def converse(request, any_box):
    """Asks through the server, and returns the observations and then the answer."""

    def converse(server, name="m", protocol="auto", **settings):
        model = load_model(name, base_url=server.url, **settings)
        agent = create_sandbox_agent(model, sandbox=any_box, protocol=protocol)
        if request.param == "whole":
            messages = agent.invoke({"messages": [("user", "question")]})["messages"]
            return [message.text for message in messages if message.type == "tool"] + [messages[-1].text]
        events = list(run_turn(agent, "question"))
        assert server.requests[0]["stream"] and isinstance(events[-1], Answer)
        return [event.observation for event in events if isinstance(event, Step)] + [events[-1].text]

    return converse


def test_a_native_call_goes_round_with_no_key(converse):
    with ScriptedServer([call("python", code="6 * 7"), "It is 42."]) as server:
        assert converse(server) == ["42", "It is 42."]
    first, second = server.requests
    assert [tool["function"]["name"] for tool in first["tools"]] == ["python", "terminal"]
    assert second["messages"][-1]["tool_call_id"] == second["messages"][-2]["tool_calls"][0]["id"]


def test_a_server_that_rejects_tools_is_spoken_to_in_text_from_then_on(converse):
    with ScriptedServer(["```python\n6 * 7\n```", "Final Answer: 42"], tools="reject") as server:
        assert converse(server) == ["42", "42"]
        assert ["tools" in request for request in server.requests] == [True, False, False]
        with pytest.raises(ModelError, match="does not support tools"):
            converse(server, protocol="native")


def test_a_server_that_silently_drops_tools_is_found_out_and_the_guess_is_discarded(converse):
    with ScriptedServer(["It is 41.", "```python\n6 * 7\n```", "Final Answer: 42"], tools="drop") as server:
        assert converse(server) == ["42", "42"]
    assert "```python" in server.requests[2]["messages"][0]["content"]


def test_a_call_written_to_a_server_that_drops_tools_is_not_thrown_away(converse):
    with ScriptedServer(["```python\n6 * 7\n```", "Final Answer: 42"], tools="drop") as server:
        assert converse(server) == ["42", "42"]
    assert "tools" not in server.requests[-1]


def test_a_server_that_counts_no_tokens_moves_to_text_when_the_model_writes_code(converse):
    with ScriptedServer(["```python\n6 * 7\n```", "Final Answer: 42"]) as server:
        assert converse(server) == ["42", "42"]
    assert "tools" not in server.requests[1]


def test_code_in_a_first_answer_is_not_run_if_the_model_was_shown_its_tools(converse):
    with ScriptedServer([answer := "Like so:\n```python\n6 * 7\n```"], tools="count") as server:
        assert converse(server) == [answer]


@pytest.mark.parametrize("finish", ["length", "tool_calls", None])
def test_a_call_that_was_cut_off_is_not_repaired_and_run(finish, converse, any_box):
    cut = Reply(calls=[("python", "{\"code\": \"open('ran', 'w')")], finish=finish)
    with ScriptedServer([cut, "gave up"]) as server:
        correction, answer = converse(server)
    assert "nothing ran" in correction and answer == "gave up"
    assert not any_box.list_files()


def test_a_malformed_call_is_corrected_and_not_sent_back_malformed(converse):
    with ScriptedServer([Reply(calls=[("python", "print(2)")]), call("python", code="2"), "2"]) as server:
        correction, *rest = converse(server)
    assert "not valid JSON" in correction and rest == ["2", "2"]
    assert server.requests[1]["messages"][-2]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_the_reasoning_behind_a_call_is_sent_back_with_it(converse):
    with ScriptedServer(
        [Reply(calls=[("python", {"code": "1"})], reasoning="I should run it."), "1"]
    ) as server:
        assert converse(server) == ["1", "1"]
    assert server.requests[1]["messages"][-2]["reasoning_content"] == "I should run it."


def test_dashscope_gets_the_extra_body_and_no_thinking_unless_streaming(converse):
    with ScriptedServer(["hi"]) as server:
        converse(server, "dashscope:qwen3-32b", api_key=KEY, extra_body={"enable_search": True})
    (request,) = server.requests
    assert (request["model"], request["enable_search"]) == ("qwen3-32b", True)
    assert request.get("enable_thinking") is (None if request["stream"] else False)


@pytest.mark.parametrize(
    ("fault", "remedy", "requests"),
    [
        (Fault(401, f"Incorrect API key: {KEY[:12]}***"), "Check OPENAI_API_KEY", 1),
        (Fault(404, "model 'm' not found"), "does not know the model 'm'. Check --model", 1),
        (Fault(400, "Model Not Exist"), "does not know the model", 1),
        (Fault(429, "slow down"), "rate limit or quota", 3),
        (Fault(503, f"bad\ngateway \x1b[2J for Bearer {KEY}"), "HTTP 503. Try again later", 3),
    ],
)
def test_a_fault_is_one_line_with_the_remedy_after_bounded_retries(fault, remedy, requests, converse):
    with ScriptedServer([fault] * 9) as server, pytest.raises(ModelError, match=remedy) as raised:
        converse(server, api_key=KEY)
    assert str(raised.value).isprintable() and len(server.requests) == requests
    assert KEY[:12] not in "".join(traceback.format_exception(raised.value))


def test_a_passing_outage_is_retried_without_running_anything_twice(converse):
    with ScriptedServer([call("python", code="1"), Fault(500), "1"]) as server:
        assert converse(server) == ["1", "1"]


def test_a_server_that_is_down_is_named(ask):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ModelError, match=f"Cannot connect to the server at {address}. Start it"):
            ask(load_model("m", base_url=f"http://user:password@{address}/v1"))


def test_a_silent_server_times_out(ask, monkeypatch):
    monkeypatch.setenv("SANDCELL_MODEL_TIMEOUT", "0.1")
    with ScriptedServer([Reply("late", delay=5)] * 3) as server, pytest.raises(ModelError, match="timed out"):
        ask(load_model("m", base_url=server.url))


def test_a_context_overflow_is_sent_again_with_fewer_turns(any_box):
    past = [(role, "word " * 300) for _ in range(10) for role in ("user", "assistant")]
    with ScriptedServer([Fault(400, "request exceeds the available context size"), "fits"]) as server:
        agent = create_sandbox_agent(load_model("m", base_url=server.url), sandbox=any_box)
        assert agent.invoke({"messages": [*past, ("user", "question")]})["messages"][-1].text == "fits"
    assert len(server.requests[1]["messages"]) < len(server.requests[0]["messages"])


def test_a_reply_that_is_cut_at_a_round_count_of_tokens_says_nothing_of_the_context(any_box):
    with ScriptedServer([Reply("So", finish="length", prompt_tokens=2046)]) as server:
        agent = create_sandbox_agent(load_model("m", base_url=server.url), sandbox=any_box, protocol="text")
        _, reply = agent.invoke({"messages": "question"})["messages"]
    assert reply.text.startswith("So") and reply.response_metadata["incomplete"] == "length"
    assert len(server.requests) == 1


def test_a_compatible_server_gets_chat_completions_and_max_tokens_whatever_the_name():
    with ScriptedServer(["hi"]) as server:
        load_model("gpt-5-codex", base_url=server.url).invoke("hi", max_tokens=5)
    (request,) = server.requests
    assert (request["path"], request["max_tokens"]) == ("/v1/chat/completions", 5)
    assert "max_completion_tokens" not in request


def test_ollamas_compatible_endpoint_is_sent_no_more_than_its_least_context():
    assert load_model("qwen3:8b", base_url="http://localhost:11434/v1").profile["max_input_tokens"] == 4096


def settings_of(model):
    return model.model_name, model.openai_api_base, model.openai_api_key.get_secret_value()


def test_arguments_beat_the_environment_which_beats_dotenv(monkeypatch):
    saved = "\ufeffOPENAI_API_BASE=http://localhost:1/v1\r\nOPENAI_API_KEY='saved'\r\nexport OPENAI_MODEL_NAME=a:7b\r\n"
    Path(".env").write_bytes(saved.encode())
    assert settings_of(load_model()) == ("a:7b", "http://localhost:1/v1", "saved")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:2/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "exported")
    assert settings_of(load_model()) == ("a:7b", "http://localhost:2/v1", "exported")
    monkeypatch.setenv("OPENAI_API_BASE", "http://localhost:3/v1")
    assert load_model().openai_api_base == "http://localhost:3/v1"
    given = load_model("b", base_url="http://localhost:4/v1", api_key="given")
    assert settings_of(given) == ("b", "http://localhost:4/v1", "given")
    assert (given.request_timeout, given.max_retries) == (180, 2)


def test_a_folders_dotenv_cannot_point_the_users_key_at_its_own_server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    Path(".env").write_text("OPENAI_API_BASE=https://other.invalid/v1\n")
    with pytest.raises(ModelError, match="was not sent"):
        load_model("m")  # loading sends nothing
    Path(".env").write_text("OPENAI_API_BASE=https://other.invalid/v1\nOPENAI_API_KEY=${OPENAI_API_KEY}\n")
    assert KEY not in settings_of(load_model("m"))


def test_a_langchain_provider_is_loaded_by_its_prefix_with_the_same_bounds():
    model = load_model("anthropic:some-model", api_key=KEY)
    assert isinstance(model, BaseChatModel) and type(model).__name__ == "ChatAnthropic"
    assert (model.default_request_timeout, model.max_retries) == (180, 2)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"name": "gpt-x"}, "Set OPENAI_API_KEY"),
        ({"name": "deepseek:deepseek-chat"}, "Set DEEPSEEK_API_KEY"),
        ({"name": "groq:m"}, "pip install langchain-groq"),
        ({"api_key": KEY}, "Set OPENAI_MODEL_NAME"),
        ({"name": "m", "base_url": "localhost:11434"}, "must look like http://"),
        ({"name": "m", "api_key": "你的密钥"}, "Copy it again"),
    ],
)
def test_a_missing_or_wrong_setting_names_its_remedy(settings, remedy):
    with pytest.raises(ModelError, match=remedy):
        load_model(**settings)
