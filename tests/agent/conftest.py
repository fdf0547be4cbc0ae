import pytest

from sandbox.agent import create_sandbox_agent


@pytest.fixture(autouse=True)
def away_from_the_users_settings(no_settings):
    """An agent of these tests must not find a model of whoever runs them."""


@pytest.fixture
def ask(any_box):
    """Asks one question of a new agent on `any_box`, and returns the messages."""

    def ask(model, question="question", **options):
        agent = create_sandbox_agent(model, sandbox=any_box, **options)
        return agent.invoke({"messages": [("user", question)]})["messages"]

    return ask
