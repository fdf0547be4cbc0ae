"""`sandcell ask`: one question, its steps and its answer."""

import sys
from argparse import Namespace
from typing import Any

from .display import PlainConsole
from .loading import loading_model
from .report import describe, print_json
from .workspace import open_workspace, read_input


def ask(arguments: Namespace) -> int:
    question = read_input(arguments)
    report: dict[str, Any] = {
        "answer": None,
        "complete": False,
        "backend": None,
        "steps": [],
        "saved": [],
        "usage": None,
        "tries": None,
    }
    workspace = conversation = None
    try:
        with loading_model(arguments) as wait_for_model, open_workspace(arguments) as workspace:
            from ..prompting.briefing import Briefing

            Briefing.prepare(workspace.box, question)
            model = wait_for_model()
            from .conversation import Conversation

            conversation = Conversation(
                arguments, model, workspace, PlainConsole(sys.stderr if arguments.json else sys.stdout)
            )
            answer = conversation.ask(question, [])
            report.update(answer=answer.text, complete=answer.complete, tries=answer.tries)
    except BaseException as error:
        report["error"] = "interrupted" if isinstance(error, KeyboardInterrupt) else describe(error)
        raise
    finally:
        if workspace:
            report.update(backend=workspace.box.backend, saved=[str(path) for path in workspace.saved])
        if conversation:
            report.update(steps=conversation.steps, usage=conversation.usage.tokens)
        if arguments.json:
            print_json(report)
    return 0 if answer.complete else 1
