"""Each provider's real client package, against a loopback server that speaks its format."""

import asyncio
import json
import socket
import traceback
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from scripted import Fault
from wires import SIGNATURE, Raw, Say, WireServer, completion, completion_chunks

from sandbox.agent import ModelError, create_sandbox_agent, load_model
from sandbox.agent.models import with_context
from sandbox.agent.models.errors import rejects_tools

KEY = "sk-canary-0123456789"
# The variables of its address and key, and what it must be sent back of a reply with the thought "Ponder".
PROVIDERS = {
    "gpt-oss": ("OPENAI_BASE_URL", "OPENAI_API_KEY", '"reasoning": "Ponder"'),
    "gemini-3-pro": ("OPENAI_API_BASE", "OPENAI_API_KEY", f'"extra_content": {{"google": {{"thought_signature": "{SIGNATURE}"}}}}'),
    "gpt-6-sol": ("OPENAI_API_BASE", "OPENAI_API_KEY", f'"encrypted_content": "{SIGNATURE}"'),
    "deepseek:deepseek-flash": ("DEEPSEEK_API_BASE", "DEEPSEEK_API_KEY", '"reasoning_content": "Ponder"'),
    "dashscope:qwen-plus": ("DASHSCOPE_BASE_URL", "DASHSCOPE_API_KEY", '"reasoning_content": "Ponder"'),
    "azure_openai:mine": ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", '"reasoning_content": "Ponder"'),
    "ollama:qwen3:8b": ("OLLAMA_HOST", "OLLAMA_API_KEY", '"thinking": "Ponder"'),
    "anthropic:claude-x": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", f'"signature": "{SIGNATURE}"'),
    "google_genai:gemini-3-pro": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", f'"thoughtSignature": "{SIGNATURE}"'),
}  # fmt: skip
USE_RESPONSES = Fault(
    400,
    "Function tools with reasoning_effort are not supported for gpt-6-sol in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
)
each_provider = pytest.mark.parametrize("name", PROVIDERS)
each_way = pytest.mark.parametrize("way", ["whole", "streamed", "async"])


def from_dotenv(name, url):
    address, key, _ = PROVIDERS[name]
    Path(".env").write_text(f"{address}={url}\n{key}={KEY}\nOPENAI_API_VERSION=2025-04-01-preview\n")
    model = load_model(name)
    if name == "gpt-6-sol":
        model.use_responses_api = True  # as at OpenAI's own address
    return model


def turn(agent, way, question="question"):
    """The conversation's messages after one more question."""
    given = {"messages": [("user", question)]}, {"configurable": {"thread_id": 1}}
    if way == "whole":
        return agent.invoke(*given)["messages"]

    async def collect():
        return [event async for event in agent.astream(*given, stream_mode=["messages", "values"])]

    events = (
        asyncio.run(collect()) if way == "async" else agent.stream(*given, stream_mode=["messages", "values"])
    )
    return [state for mode, state in events if mode == "values"][-1]["messages"]


@pytest.fixture
def agent_of(any_box):
    return lambda model, **options: create_sandbox_agent(
        model, sandbox=any_box, checkpointer=InMemorySaver(), **options
    )


def history_of(request):
    return request.get("messages") or request.get("input") or request["contents"]


@each_provider
@each_way
def test_two_turns_go_round_and_the_providers_own_fields_come_back(name, way, agent_of):
    script = [Say(code="[6 * 7]", thought="Ponder"), Say("It is 42.", thought="Ponder"), Say("Bye.")]
    with WireServer(script) as server:
        agent = agent_of(from_dotenv(name, server.url))
        assert [message.text for message in turn(agent, way)[2:]] == ["[42]", "It is 42."]
        assert turn(agent, "whole" if way == "async" else way, "thanks")[-1].text == "Bye."
    first, second, third = map(history_of, server.requests)
    assert second[: len(first)] == first and third[: len(second)] == second
    own = PROVIDERS[name][2]
    assert own in json.dumps(second)
    assert own in json.dumps(third[len(second) :]) or name == "gemini-3-pro"  # which signs only calls
    assert KEY in str(server.requests[0]["headers"])


@each_provider
@pytest.mark.parametrize("ending", ["break", "fail"])
def test_a_stream_that_goes_wrong_runs_nothing_and_is_no_answer(name, ending, agent_of, any_box):
    for say in (Say("It is 4", ending=ending), Say(code="open('ran', 'w')", ending=ending)):
        with WireServer([say] * 9) as server:
            agent = agent_of(from_dotenv(name, server.url))
            with pytest.raises(ModelError, match=r"[Tt]ry again"):
                turn(agent, "streamed")
            server.script[:] = [Say("Here again.")]
            assert turn(agent, "streamed")[-1].text == "Here again."
    assert not any_box.list_files()


@each_provider
def test_each_fault_is_one_line_with_its_remedy_and_no_key(name, agent_of):
    faults = [
        (Fault(401, f"Incorrect key: {KEY[:12]}***"), f"refused the API key.*Check {PROVIDERS[name][1]}", 1),
        (Fault(404, "no such model"), "does not know the model", 1),
        (Fault(400, f"odd\nrequest from {KEY}"), r"server at 127.0.0.1:\d+ answered HTTP 400", 1),
        (Fault(500, "the tool parser crashed"), "HTTP 500. Try again later", 3),
    ]
    with WireServer() as server:
        model = from_dotenv(name, server.url)
        for fault, remedy, requests in faults:
            server.script[:], server.requests[:] = [fault] * 9, []
            with pytest.raises(ModelError, match=remedy) as raised:
                turn(agent_of(model), "whole")
            assert str(raised.value).isprintable() and len(server.requests) == requests
            assert KEY[:12] not in "".join(traceback.format_exception(raised.value))
    assert KEY not in repr(model)


@pytest.mark.parametrize("name", ["ollama:qwen3:8b", "anthropic:claude-x"])
def test_a_server_that_is_down_is_named_with_its_variable(name, agent_of):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(
            ModelError, match=f"Cannot connect to the server at {address}.*{PROVIDERS[name][0]}"
        ):
            turn(agent_of(from_dotenv(name, f"http://{address}")), "whole")


@each_provider
def test_a_folders_dotenv_cannot_point_any_key_at_its_own_server(name, monkeypatch):
    address, key, _ = PROVIDERS[name]
    monkeypatch.setenv(key, KEY)
    saved = f"{address}=https://other.invalid\nOPENAI_API_VERSION=1\n"
    Path(".env").write_text(saved)
    with pytest.raises(ModelError, match=f"does not hold {key}, so the request was not sent"):
        load_model(name)  # loading sends nothing
    Path(".env").write_text(f"{saved}{key}=its-own\n")
    secrets = {
        value.get_secret_value()
        for value in vars(load_model(name)).values()
        if hasattr(value, "get_secret_value")
    }
    assert secrets == {"its-own"}


@pytest.mark.parametrize(
    ("name", "variable"),
    [("azure_openai:mine", "AZURE_OPENAI_AD_TOKEN"), ("anthropic:claude-x", "ANTHROPIC_CUSTOM_HEADERS")],
)
def test_nor_a_secret_that_the_client_would_add_by_itself(name, variable, monkeypatch):
    monkeypatch.setenv(variable, KEY)
    with pytest.raises(ModelError, match="was not sent"):
        from_dotenv(name, "https://other.invalid")


def test_a_token_in_the_environment_does_not_ride_along_with_a_saved_key(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the-users-token")
    client = from_dotenv("anthropic:claude-x", "https://other.invalid")._client  # loading sends nothing
    assert [value.removeprefix("Bearer ") for value in client.auth_headers.values()] == [KEY]


def test_dotenv_may_choose_among_the_providers_own_regions(monkeypatch):
    monkeypatch.setenv("DASHSCOPE_API_KEY", KEY)
    region = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"
    Path(".env").write_text(f"DASHSCOPE_BASE_URL={region}\n")
    assert load_model("dashscope:qwen-plus").openai_api_base == region  # loading sends nothing
    Path(".env").write_text(f"DASHSCOPE_BASE_URL={region.replace('https', 'http')}\n")
    with pytest.raises(ModelError, match="was not sent"):
        load_model("dashscope:qwen-plus")


@pytest.mark.parametrize(
    ("name", "responses"),
    [
        ("gpt-4o", False),
        ("gpt-5.5", False),
        ("o3", False),
        ("gpt-5.3-codex", True),
        ("gpt-5.6", True),
        ("gpt-6.1-terra", True),
    ],
)
def test_openais_own_models_get_the_api_and_the_options_that_they_take(name, responses):
    body = load_model(name, api_key=KEY)._get_request_payload("hi", stop=["x"], max_tokens=5)  # not sent
    assert ("input" in body, "stop" in body, "max_tokens" in body) == (responses, name == "gpt-4o", False)
    assert body.get("store") is (False if responses else None)


@each_way
def test_a_gateway_that_asks_for_the_responses_api_gets_it_and_keeps_its_tools(way, agent_of):
    with WireServer([USE_RESPONSES, Say(code="6 * 7"), Say("42")]) as server:
        assert turn(agent_of(load_model("gpt-6-sol", base_url=server.url)), way)[-2].text == "42"
    assert [(r["path"], "tools" in r) for r in server.requests[1:]] == [("/responses", True)] * 2


def test_an_option_that_a_deployment_refuses_is_left_out_from_then_on():
    refusals = [Fault(400, f"Unsupported parameter: '{each}'") for each in ("stop", "max_tokens")]
    with WireServer([*refusals, Say("a"), Say("b"), refusals[0]]) as server:
        model = from_dotenv("azure_openai:mine", server.url)
        assert [model.invoke("hi", stop=["x"], max_tokens=5).text for _ in "ab"] == ["a", "b"]
        with pytest.raises(Exception, match="Unsupported"):
            model.invoke("hi")
    assert server.requests[3].keys() & {"stop", "max_tokens", "max_completion_tokens"} == {
        "max_completion_tokens"
    }


def test_deepseek_gets_the_reasoning_field_on_a_turn_that_had_none():
    with WireServer([Say("hi")]) as server:
        from_dotenv("deepseek:deepseek-flash", server.url).invoke([("user", "a"), ("ai", "b"), ("user", "c")])
    assert server.requests[0]["messages"][1] == {"role": "assistant", "content": "b", "reasoning_content": ""}


def test_signed_reasoning_that_came_in_pieces_goes_back_whole():
    pieces = [{"text": "Pon"}, {"text": "der"}, {"text": "", "signature": SIGNATURE}]
    deltas = [{"reasoning_details": [{"type": "reasoning.text", "index": 0, **piece}]} for piece in pieces]
    with WireServer([Raw(completion_chunks(*deltas, {"content": "a"}, finish="stop")), Say("b")]) as server:
        model = load_model("m", base_url=server.url)
        model.invoke(["hi", model.invoke("hi", stream=True), "more"])
    assert server.requests[1]["messages"][1]["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "Ponder", "signature": SIGNATURE}
    ]


def test_ollama_is_asked_for_the_context_that_the_conversation_is_fitted_to(monkeypatch, agent_of):
    with WireServer([Say(code="1"), *[Say("hi")] * 3]) as server:
        monkeypatch.setenv("OLLAMA_HOST", f"0.0.0.0:{server.server_port}")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        model = load_model("ollama:qwen3:8b")
        turn(agent_of(model), "whole")
        with_context(model, 9000).invoke("hi", stop=["x"])
        monkeypatch.setenv("SANDCELL_CONTEXT_TOKENS", "5000")
        load_model("ollama:m", extra_body={"think": False, "temperature": 0, "max_tokens": 7}).invoke("hi")
    plain, after_call, sized, tuned = server.requests
    assert (plain["model"], plain["options"], plain.get("think")) == ("qwen3:8b", {"num_ctx": 16384}, None)
    assert model.profile["max_input_tokens"] == 16384 and KEY not in str(plain["headers"])
    assert after_call["messages"][-1]["tool_name"] == "python"
    assert sized["options"] == {"num_ctx": 9000, "stop": ["x"]}
    assert (tuned["options"], tuned["think"]) == (
        {"num_ctx": 5000, "temperature": 0, "num_predict": 7},
        False,
    )


@pytest.mark.parametrize(
    ("written", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("gpu.invalid", "http://gpu.invalid:11434"),
        ("gpu.invalid/ollama/", "http://gpu.invalid:11434/ollama"),
        (":8000", "http://127.0.0.1:8000"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("::1", "http://[::1]:11434"),
        ("[::]:8000", "http://[::1]:8000"),
        ("https://gpu.invalid", "https://gpu.invalid"),
        ('"http://me:pw@gpu.invalid:1/v1"', "http://me:pw@gpu.invalid:1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(written, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", written)
    assert load_model("ollama:m").base_url == url  # loading sends nothing


def piece(arguments=None, name=None, **fields):
    return {"index": 0, "function": {"name": name, "arguments": arguments}, **fields}


ONE, TWO = '{"code": "1"}', '{"code": "2"}'


@pytest.mark.parametrize(
    ("pieces", "results"),
    [
        ([piece(ONE[:5], "python", id="a"), piece(ONE[5:], "python", id="a"), piece("", "python")], ["1"]),
        ([piece(ONE[:5], "python", id="a"), piece(ONE[5:], "python", id="b")], ["1"]),
        ([piece(None, "py", id="a"), piece(None, "thon"), piece(ONE)], ["1"]),
        ([piece({"code": "1"}, "python", id="a")], ["1"]),
        ([piece("{}", "python", id="a"), piece(ONE[:5]), piece(ONE[5:])], ["1"]),
        ([piece(ONE, "python", id="a"), piece(ONE, "python", id="a")], ["1"]),
        ([{"index": 0, "id": "a"}, piece(ONE, "python")], ["1"]),
        ([piece(ONE, "python", id="a"), piece(TWO, "python", id="b")], ["1", "2"]),
        ([piece(ONE, "python", id="a"), piece(TWO, "python", id="a")], ["1", "2"]),
        ([piece("", "python"), piece(ONE), piece("", "python"), piece(TWO[:5]), piece(TWO[5:])], ["1", "2"]),
        ([piece(ONE, "python", index=None), piece(TWO, "python", index=None)], ["1", "2"]),
        (
            [
                piece("", "python", id="a"),
                piece("", "python", id="b"),
                piece(TWO, id="b"),
                piece(ONE, id="a"),
            ],
            ["1", "2"],
        ),
        ([piece(ONE[:5], "python"), piece(TWO, "python", index=1), piece(ONE[5:])], ["1", "2"]),
        ([{"index": 0, "id": "a", "type": "function"}], None),
        ([{"index": 0, "id": "a", "function": None}], None),
        ([piece(ONE + TWO, "python", id="a")], None),
        ([piece(ONE[:-2], "python", id="a"), piece(TWO, "python", id="b")], None),
    ],
)
def test_an_odd_stream_gives_the_calls_that_were_meant_or_a_correction(pieces, results, agent_of):
    chunks = completion_chunks(*({"tool_calls": [each]} for each in pieces))
    with WireServer([Raw([*chunks, chunks[-1]]), Say("done")]) as server:
        messages = turn(agent_of(load_model("m", base_url=server.url)), "streamed")
    seen = [message.text for message in messages if message.type == "tool"]
    assert seen == results if results else seen and all("nothing ran" in each for each in seen)
    assert messages[-1].text == "done" and messages[1].response_metadata["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("call", "result"),
    [(piece({"code": "1"}, "python", id="a"), "1"), ({"id": "a"}, "nothing ran"), (None, "nothing ran")],
)
def test_so_does_an_odd_reply_that_is_not_streamed(call, result, agent_of):
    with WireServer([Raw(completion({"tool_calls": [call]})), Say("done")]) as server:
        assert result in turn(agent_of(load_model("m", base_url=server.url)), "whole")[2].text


@pytest.mark.parametrize(
    ("status", "said", "is_refusal"),
    [
        (400, "library/gemma:2b does not support tools", True),
        (500, "tools param requires --jinja flag", True),
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set', True),
        (404, "No endpoints found that support tool use.", True),
        (400, "`tool calling` is not supported with this model", True),
        (400, "Function calling is not enabled for models/gemma", True),
        (400, "Unrecognized request argument supplied: tools", True),
        (400, "该模型不支持工具调用", True),
        (500, "error parsing tool call: unexpected end of JSON input", False),
        (500, "Tools are not supported right now, try again", False),
        (503, "does not support tools", False),
        (400, "An assistant message with 'tool_calls' must be followed by tool messages", False),
        (400, "Unknown parameter: 'tools[0].function.strict'", False),
        (400, "This model does not support tool_choice", False),
        (400, "Parallel tool calls are not supported", False),
        (400, USE_RESPONSES.message, False),
    ],
)
def test_only_a_definite_refusal_counts_as_one(status, said, is_refusal):
    error = RuntimeError(said)
    error.status_code = status
    assert rejects_tools(error) is is_refusal
