"""Nothing that one turn leaves in the history makes all later ones fail.

Each provider's real client talks to a loopback server, which refuses what the provider's documents rule out.
"""

import base64
import contextlib
import hashlib
import itertools
import json
import re
import struct

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, message_to_dict, messages_from_dict
from langgraph.checkpoint.memory import InMemorySaver
from scripted import Fault
from wires import SIGNATURE, Raw, Say, WireServer, completion, completion_chunks

from sandbox import Sandbox
from sandbox.agent import ModelError, SandboxMiddleware, create_sandbox_agent, load_model
from sandbox.agent.events import run_turn
from sandbox.agent.prompting.messages import noted

THREAD = {"configurable": {"thread_id": "one"}}
CLAUDE, GEMINI, RESPONSES = "anthropic:claude-x", "google_genai:gemini-3-pro", "gpt-6-sol"
PROVIDERS = ["gpt-oss", RESPONSES, CLAUDE, GEMINI, "ollama:qwen3"]
UNBOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


@pytest.fixture(scope="module")
def box(any_backend):
    with Sandbox(any_backend) as box:
        yield box


@pytest.fixture(scope="module")
def running():
    with WireServer() as server:
        yield server


@pytest.fixture
def server(running):
    running.script[:], running.requests[:] = [], []
    return running


@pytest.fixture
def agent_of(server, box):
    saver = InMemorySaver()

    def agent_of(name, **options):
        model = load_model(name, base_url=server.url, api_key="sk-canary-0123456789")
        if name == RESPONSES:
            model.use_responses_api = True
        return create_sandbox_agent(model, sandbox=box, checkpointer=saver, **options)

    return agent_of


def say(agent, *messages):
    return agent.invoke({"messages": list(messages)}, THREAD)["messages"][-1].text


def history_of(request):
    return request.get("messages") or request.get("input") or request["contents"]


def sent(request):
    return json.dumps(history_of(request))


def parts_of(value):
    """Every object in a JSON value."""
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from parts_of(each)


def assert_well_formed(request):
    assert not re.search(r"(?<!\\)\\u(0000|d[89a-f])", sent(request))
    calls, results = [], []
    for part in parts_of(history_of(request)):
        call = part.get("function") or part.get("functionCall")
        if call or part.get("type") in ("tool_use", "function_call"):
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", (call or part)["name"])
            calls.append(part.get("call_id") or part.get("id"))
        elif part.get("role") == "tool" or part.keys() & {"tool_use_id", "functionResponse", "call_id"}:
            results.append(part.get("tool_call_id") or part.get("tool_use_id") or part.get("call_id"))
        if "role" in part and not part.get("tool_calls"):
            assert str(part.get("content") or part.get("parts") or "").strip()
    assert calls == results and len(set(filter(None, calls))) == len(list(filter(None, calls)))


def binding(*replies):
    """Claude's replies, each with a thinking block that is bound to all that came before it."""
    left = list(replies)

    def seal(request, end):
        before = [request.get("system"), request.get("tools"), request["messages"][:end]]
        return hashlib.sha256(json.dumps(before).encode()).hexdigest()

    def answer(request):
        for index, message in enumerate(request["messages"]):
            if any(p["thinking"] != seal(request, index) for p in parts_of(message) if "thinking" in p):
                return Fault(400, f"messages.{index}.content.0: {UNBOUND}")
        reply = left.pop(0) if left else Say("Fine.")
        return Say(reply.text, reply.code, thought=seal(request, None))

    return [answer] * 99


def lookup(word: str) -> str:
    """Looks a word up."""
    return word


@pytest.mark.parametrize(
    "change", [{"system_prompt": "Be brief."}, {"tools": [lookup]}, {"protocol": "text"}]
)
def test_thinking_that_a_change_has_unbound_is_dropped_once(change, server, agent_of):
    server.script += binding(Say(code="1"), Say("One."), Say(code="2"), Say("Two."))
    assert say(agent_of(CLAUDE), "first") == "One."
    assert [say(agent_of(CLAUDE, **change), question) for question in "ab"] == ["Two.", "Fine."]
    assert [sent(request).count(SIGNATURE) for request in server.requests] == [0, 1, 2, 0, 1, 2]


def test_so_is_thinking_that_a_compaction_has_unbound(server, agent_of):
    server.script += binding(*[Say(code="print('7' * 500)"), Say("Done.")] * 6)
    agent = agent_of(CLAUDE, context_tokens=4000)
    for number in range(6):
        assert list(run_turn(agent, f"question {number}", "one"))[-1].text == "Done."
    assert "in short" in sent(server.requests[-1]) and 12 < len(server.requests) <= 16


@pytest.mark.parametrize("name", PROVIDERS)
def test_an_odd_history_is_sent_well_formed(name, server, agent_of):
    def calling(*calls, **fields):
        return AIMessage(
            "", tool_calls=[{"name": n, "id": i, "args": {"code": "\0"}} for n, i in calls], **fields
        )

    server.script += [Say("Fine.")]
    past = [
        *(HumanMessage(" "), AIMessage(""), HumanMessage("a\0b"), calling(("python", "a"), ("python", "a"))),
        *(ToolMessage("", tool_call_id="a"), ToolMessage("stray", tool_call_id="z"), calling(("python", "a"))),
        *(ToolMessage("\0", tool_call_id="a"), calling(("run code!", "b"), ("x" * 99, None))),
        AIMessage("", invalid_tool_calls=[{"name": "python", "id": "c", "args": "{", "error": None}]),
    ]  # fmt: skip
    assert say(agent_of(name), *past, "caf\udce9") == "Fine."
    assert_well_formed(*server.requests)


@pytest.mark.parametrize("name", ["gpt-oss", CLAUDE])
def test_a_reply_with_half_a_character_is_kept_and_sent_back(name, server, agent_of):
    server.script += [Say(code="len('\ud83d')"), Say("So \ud83d\0"), Say("Fine.")]
    agent = agent_of(name)
    assert [say(agent, question) for question in "ab"] == ["So \\ud83d\\x00", "Fine."]
    assert_well_formed(server.requests[-1])


@pytest.mark.parametrize("first", PROVIDERS)
@pytest.mark.parametrize("is_noted", [True, False], ids=["now", "earlier release"])
def test_another_provider_goes_on_with_the_conversation(first, is_noted, server, agent_of, box):
    def strict(request):
        if re.search(f"Ponder|{SIGNATURE}|rs_1|fc_1|msg_1", sent(request)):
            return Fault(400, "Unknown field, or an item that is not ours: 'signature'")
        assert_well_formed(request)
        return Say("Fine.")

    server.script += [Say(code="6 * 7", thought="Ponder"), Say("It is 42.", thought="Ponder")]
    list(run_turn(agent := agent_of(first), "first", "one"))
    kept = json.dumps([message_to_dict(m) for m in agent.get_state(THREAD).values["messages"]])
    kept = kept if is_noted else kept.replace('"written_by"', '"unknown"')
    for name in sorted(set(PROVIDERS) - {first}):
        server.script[:], server.requests[:] = [strict] * 2, []
        given = {"messages": [*messages_from_dict(json.loads(kept)), "next"]}
        state = agent_of(name).invoke(given, {"configurable": {"thread_id": name}})
        assert state["messages"][-1].text == "Fine." and len(server.requests) <= (1 if is_noted else 2)
        assert "6 * 7" in sent(server.requests[-1]) and "It is 42." in sent(server.requests[-1])


def refusing(word, refusal, *replies):
    left = list(replies)
    return [lambda request: refusal if word in sent(request) else left.pop(0) if left else Say("Fine.")] * 99


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        (CLAUDE, Fault(400, "Could not process image")),
        (CLAUDE, Fault(413, "Request exceeds the maximum size")),
        ("gpt-oss", Fault(404, "No endpoints found that support image input")),
    ],
)
def test_a_refused_picture_costs_only_itself(name, refusal, server, agent_of, caplog):
    draw = Say(code="open('bad.png', 'wb').write(b'\\x89PNG, and no more')")
    server.script += refusing("image/png", refusal, draw)
    agent = agent_of(name, show_figures=True)
    assert [say(agent, question) for question in "ab"] == ["Fine."] * 2
    assert len(server.requests) == 5 and "server refused it" in sent(server.requests[-1])
    assert caplog.text.count("no longer shown earlier pictures") == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_middleware_alone_outlives_a_changed_prompt_and_a_refused_picture(is_async, server, box):
    model, saver = load_model(CLAUDE, base_url=server.url, api_key="key"), InMemorySaver()
    middleware = [SandboxMiddleware(sandbox=box, show_figures=True)]

    async def answer(prompt):
        agent = create_agent(model, middleware=middleware, system_prompt=prompt, checkpointer=saver)
        given = {"messages": "Go."}
        state = await agent.ainvoke(given, THREAD) if is_async else agent.invoke(given, THREAD)
        return state["messages"][-1].text

    server.script += binding(Say(code="1"), Say("One."), Say(code="2"), Say("Two."))
    assert [await answer(prompt) for prompt in "abb"] == ["One.", "Two.", "Fine."]
    assert [sent(request).count(SIGNATURE) for request in server.requests] == [0, 1, 2, 0, 1, 2]
    draw = Say(code="open('bad.png', 'wb').write(b'\\x89PNG, and no more')")
    server.script[:] = refusing("image/png", Fault(400, "Could not process image"), draw)
    assert [await answer("b") for _ in "ab"] == ["Fine."] * 2
    assert len(server.requests) == 6 + 5 and "server refused it" in sent(server.requests[-1])


def test_a_questions_own_picture_is_never_left_out_of_its_answer(server, agent_of):
    server.script += refusing("image/png", Fault(400, "Could not process image"))
    agent, picture = agent_of(CLAUDE), {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    with pytest.raises(ModelError, match="Could not process image"):
        say(agent, HumanMessage([{"type": "text", "text": "What is this?"}, picture]))
    assert say(agent, "Never mind.") == "Fine."


@pytest.mark.parametrize("name", [CLAUDE, GEMINI, "ollama:qwen3"])
def test_an_attachment_that_the_client_cannot_write_fails_only_its_own_turn(name, server, agent_of):
    server.script += [Say("Fine.")] * 3
    agent = agent_of(name, protocol="native")
    with pytest.raises(ModelError):
        say(
            agent,
            HumanMessage(
                [{"type": "text", "text": "See?"}, {"type": "image", "file_id": "x"}, {"type": "image_url"}]
            ),
        )
    assert say(agent, "Never mind.") == "Fine."


def test_an_oversized_picture_in_a_stored_history_is_not_sent(server, agent_of):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 2400, 9000)
    result = noted(ToolMessage("drawn", tool_call_id="a"), figures=[base64.b64encode(header).decode()])
    call = AIMessage("", tool_calls=[{"name": "python", "id": "a", "args": {}}])
    server.script += [Say("Fine.")]
    assert say(agent_of(CLAUDE, show_figures=True), "draw", call, result, "and?") == "Fine."
    assert "image/png" not in sent(server.requests[0]) and "too large to show" in sent(server.requests[0])


BLOCKED = {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}


@pytest.mark.parametrize("where", ["question", "result", "answer"])
@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("dashscope:qwen-plus", Fault(400, "Input data may contain inappropriate content.")),
        ("gpt-oss", Fault(403, "This model requires moderation. Your input was flagged.")),
        ("gpt-oss", Fault(400, "For no reason that is given.")),
        ("gpt-oss", Raw(completion_chunks({"content": "I can"}, finish="content_filter"))),
        (GEMINI, Raw([BLOCKED])),
    ],
    ids=["400", "403", "unexplained", "ending", "blocked"],
)
def test_a_turn_that_a_filter_refuses_is_left_out_and_the_rest_stays(
    name, refusal, where, server, agent_of, caplog
):
    first = {"result": [Say(code="'tab' + 'oo'")], "answer": [Say("It is taboo.")]}.get(where, [])
    server.script += refusing("taboo", refusal, Say("Noted."), *first)
    agent = agent_of(name)

    def answer(question):
        with contextlib.suppress(ModelError):
            return list(run_turn(agent, question, "one"))[-1].text

    assert answer("Use euros.") == "Noted."
    answer("taboo" if where == "question" else "Go.")
    if where == "answer":
        assert answer("And?") != "Fine."
    assert answer("Next.") == "Fine."
    count = len(server.requests)
    assert answer("Last.") == "Fine." and len(server.requests) == count + 1
    before, _, last = map(history_of, server.requests[-3:])  # the refused one came once more
    assert last[: len(before)] == before and "Use euros." in str(last) and "are left out" in str(last)
    assert "taboo" in str(agent.get_state(THREAD).values["messages"])
    assert caplog.text.count("earlier turn(s)") == 1


def test_a_refusal_that_no_omission_ends_costs_no_message(server, agent_of):
    server.script += [Say("Noted."), *[Fault(400, "Your credit balance is too low.")] * 20]
    say(agent := agent_of(CLAUDE), "Use euros.")
    for question in "second", "third":
        with pytest.raises(ModelError, match="credit balance"):
            say(agent, question)
    server.script[:] = [Say("Fine.")]
    assert say(agent, "Now?") == "Fine."
    assert all(word in sent(server.requests[-1]) for word in ("euros", "second", "third"))


CREDIT, KEY = Fault(400, "Your credit balance is too low."), Fault(400, "API key expired.")
LIMIT = Raw({"error": {"code": 429, "message": "Slow down."}})  # as a gateway sends it, with a status of 200
GARBLED, UNEXPLAINED = Raw({"choices": None}), Fault(400, "Upstream error.")


@pytest.mark.parametrize(
    "faults",
    [
        *([fault, fault, Say("Fine."), fault] for fault in (CREDIT, KEY, LIMIT, GARBLED)),
        [UNEXPLAINED] * 2,
        [UNEXPLAINED] * 3,
        [Fault(403, "The moderation service cannot be reached.")] * 2,
        [UNEXPLAINED, UNEXPLAINED, Say("Fine."), Fault(401)],
    ],
)
def test_nor_does_a_fault_that_passes_while_less_is_being_tried(faults, server, agent_of, caplog):
    server.script += [Say("Noted."), *faults, *[Say("Fine.")] * 9]
    agent = agent_of("gpt-oss", protocol="native")
    questions = ["Use euros.", "second", "third", "fourth", "fifth", "Now?"]
    for question in questions:
        with contextlib.suppress(ModelError):
            say(agent, question)
    assert all(question in sent(server.requests[-1]) for question in questions) and not caplog.records


def test_a_picture_outlasts_an_outage_that_speaks_of_pictures(server, agent_of):
    draw = Say(code="open('fine.png', 'wb').write(b'\\x89PNG, and no more')")
    server.script += [draw, Fault(400, "Timeout while processing the image."), *[Say("Fine.")] * 4]
    agent = agent_of(CLAUDE, show_figures=True)
    assert [say(agent, question) for question in "ab"] == ["Fine."] * 2
    assert "image/png" in sent(server.requests[-1])


def test_nor_does_a_filter_that_cuts_the_reply_whatever_is_left_out(server, agent_of):
    cut = Raw(completion({"content": "I can"}, finish="content_filter"))
    server.script += refusing("taboo", cut, Say("Noted."))
    agent = agent_of("gpt-oss")
    for question in "Use euros.", "taboo", "taboo again":
        say(agent, question)
    assert say(agent, "Now?") == "Fine." and "euros" in sent(server.requests[-1])


def test_ids_that_a_server_will_not_take_are_replaced(server, agent_of):
    refusal = Fault(400, "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.")
    server.script += refusing("call_1", refusal)
    call = AIMessage("", tool_calls=[{"name": "python", "id": "call_1", "args": {}}])
    assert (
        say(agent_of("mistral-small"), "go", call, ToolMessage("1", tool_call_id="call_1"), "and?") == "Fine."
    )
    assert_well_formed(server.requests[-1])


@pytest.mark.parametrize("context", [4000, 1_000_000, 100_000_000])
def test_one_overlong_message_fails_only_its_own_turn(context, server, agent_of):
    refusal = Fault(400, "Invalid 'messages[1].content': string too long.")
    server.script += [lambda request: refusal if len(sent(request)) > 200_000 else Say("Fine.")] * 99
    agent = agent_of("gpt-oss", context_tokens=context)
    with pytest.raises(ModelError, match="as a file"):
        say(agent, "word " * 50_000)
    assert [say(agent, question) for question in "ab"] == ["Fine."] * 2


def test_a_rate_limit_that_speaks_of_the_context_leaves_it_as_large_as_it_was(server, agent_of):
    server.script += [*[Fault(429, "Too many tokens: reduce the context length or wait.")] * 3, Say("Fine.")]
    agent = agent_of("gpt-oss")
    past = itertools.chain(*((f"question {n} " + "word " * 300, AIMessage("ok")) for n in range(9)))
    with pytest.raises(ModelError, match="rate limit"):
        say(agent, *past, "now")
    assert say(agent, "again") == "Fine."
    assert history_of(server.requests[-1])[:19] == history_of(server.requests[0])[:19]


@pytest.mark.parametrize("name", PROVIDERS[1:])
def test_a_403_gives_its_reason_and_no_part_of_the_key(name, server, agent_of):
    server.script += [Fault(403, "The free tier of sk-canary-01*** is exhausted.")]
    with pytest.raises(ModelError, match=r"HTTP 403.*free tier of \*\*\* is exhausted") as raised:
        say(agent_of(name), "hi")
    assert "refused the API key" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "only_streams", "requests"),
    [("qwen3-235b-a22b-thinking-2507", False, 2), ("qwen3-new", False, 3), ("qwen3-new", True, 4)],
)
def test_a_dashscope_model_that_can_only_think_is_let_think(name, only_streams, requests, server):
    def answer(request):
        if request.get("enable_thinking") is False:
            return Fault(400, "The value of the enable_thinking parameter is restricted to True.")
        if only_streams and not request["stream"]:
            return Fault(400, "This model only support stream mode, please enable the stream parameter.")
        return Say("Fine.")

    server.script += [answer] * 9
    model = load_model(f"dashscope:{name}", base_url=server.url, api_key="key")
    assert [model.invoke("hi").text for _ in "ab"] == ["Fine."] * 2 and len(server.requests) == requests
