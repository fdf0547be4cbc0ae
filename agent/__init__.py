"""Everything that knows of models. Names load on first use, because importing LangChain takes seconds."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sandbox import Store as Store

    from .graph import create_sandbox_agent as create_sandbox_agent
    from .integrations.dataframes import create_csv_agent as create_csv_agent
    from .integrations.dataframes import create_pandas_dataframe_agent as create_pandas_dataframe_agent
    from .integrations.deepagents import SandcellBackend as SandcellBackend
    from .integrations.dropins import PythonAstREPLTool as PythonAstREPLTool
    from .integrations.dropins import PythonREPL as PythonREPL
    from .integrations.dropins import PythonREPLTool as PythonREPLTool
    from .integrations.dropins import ShellTool as ShellTool
    from .models import load_model as load_model
    from .models.errors import ModelError as ModelError
    from .sessions.middleware import SandboxMiddleware as SandboxMiddleware
    from .sessions.tools import PythonTool as PythonTool
    from .sessions.tools import TerminalTool as TerminalTool

_HOMES = {
    "ModelError": "models.errors",
    "PythonAstREPLTool": "integrations.dropins",
    "PythonREPL": "integrations.dropins",
    "PythonREPLTool": "integrations.dropins",
    "PythonTool": "sessions.tools",
    "SandboxMiddleware": "sessions.middleware",
    "SandcellBackend": "integrations.deepagents",
    "ShellTool": "integrations.dropins",
    "Store": ".state.store",
    "TerminalTool": "sessions.tools",
    "create_csv_agent": "integrations.dataframes",
    "create_pandas_dataframe_agent": "integrations.dataframes",
    "create_sandbox_agent": "graph",
    "load_model": "models",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
