import os

import pytest

from sandbox.agent import create_sandbox_agent


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    """No key, address or .env of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "OLLAMA_", "DEEPSEEK_", "DASHSCOPE_", "ANTHROPIC_", "SANDCELL_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ask(any_box):
    """Asks one question of a new agent on `any_box`, and returns the messages."""

    def ask(model, question="question", **options):
        agent = create_sandbox_agent(model, sandbox=any_box, **options)
        return agent.invoke({"messages": [("user", question)]})["messages"]

    return ask
