"""LangChain's own test suites, for every tool."""

import pytest
from langchain_tests import integration_tests, unit_tests

from sandbox import Sandbox
from sandbox.agent import PythonAstREPLTool, PythonREPLTool, PythonTool, ShellTool, TerminalTool

EXAMPLES = {
    PythonTool: {"code": "1 + 1"},
    TerminalTool: {"command": "ls"},
    PythonREPLTool: {"query": "print(1)"},
    PythonAstREPLTool: {"query": "1 + 1"},
    ShellTool: {"commands": ["pwd", "ls"]},
}


@pytest.fixture(scope="module")
def shared_box(any_backend):
    with Sandbox(any_backend) as box:
        yield box


class EachTool:
    @pytest.fixture(autouse=True, params=EXAMPLES, ids=lambda kind: kind.__name__)
    def choose(self, request, shared_box):
        self.kind, self.box = request.param, shared_box

    @property
    def tool_constructor(self):
        return self.kind

    @property
    def tool_constructor_params(self):
        return {"sandbox": self.box}

    @property
    def tool_invoke_params_example(self):
        return EXAMPLES[self.kind]


class TestUnit(EachTool, unit_tests.ToolsUnitTests):
    pass


class TestIntegration(EachTool, integration_tests.ToolsIntegrationTests):
    pass
