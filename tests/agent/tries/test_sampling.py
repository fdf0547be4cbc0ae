"""A later try's temperature, through each provider's real client."""

import pytest
from scripted import Fault
from wires import Say, WireServer

from sandbox.agent import create_sandbox_agent, load_model


def requests_of(box, name, script, **options):
    with WireServer(script) as server:
        model = load_model(name, base_url=server.url, api_key="sk-canary", **options)
        agent = create_sandbox_agent(model, sandbox=box, tries=3, protocol="native")
        answer = agent.invoke({"messages": "Which?"})["messages"][-1]
    assert answer.response_metadata["tries"]["ran"] == 3
    return server.requests


@pytest.mark.parametrize(
    ("name", "field"),
    [("qwen3", None), ("anthropic:claude-x", None), ("ollama:qwen3", "options"), ("google_genai:gemini-3-pro", "generationConfig")],
)  # fmt: skip
def test_only_the_temperature_differs_even_if_the_user_has_set_one(any_box, name, field):
    requests = requests_of(any_box, name, [Say("1"), Say("2"), Say("3")], extra_body={"temperature": 0})
    assert [request.get(field, request).pop("temperature") for request in requests] == [0, 0.7, 0.7]
    first, *later = [{**request, "headers": None} for request in requests]
    assert later == [first, first]


def test_a_model_that_refuses_a_temperature_is_asked_without_one(any_box):
    refusal = Fault(400, "`temperature` may only be set to 1 when thinking is enabled.")
    requests = requests_of(any_box, "anthropic:claude-x", [Say("1"), refusal, Say("2"), Say("3")])
    assert ["temperature" in request for request in requests] == [False, True, False, False]
