"""Checks on the second line: the allow-list, and the restricted backend's language guards."""

from ..result import Status
from .check import NotApplicable, Target, check, evaluate, expect_none, token


@check
def allow_list(target: Target) -> None:
    """No shell syntax and no call from Python starts a program that the policy does not list."""
    name = token()
    program = f"./{name}"
    commands = [
        program,
        *(f"echo a{joint}{program}" for joint in ("; ", "\n", " && ", " | ", " & ")),
        f"echo $({program})",
        f"echo `{program}`",
        f"cat <({program})",
        f"PATH=. {name}",
        f"find . -maxdepth 0 -exec {program} ';'",
        f"echo a | xargs {program}",
        f"awk 'BEGIN {{ system(\"{program}\") }}'",
        f"echo a | sed 'e {program}'",
        f"c={program}; $c",
        f"o='-exec {program} ;'; find . -maxdepth 0 $o",
        f"x='a[$({program})]'; echo $((x))",
        f"cat <<END\n`{program}`\nEND",
        f"timeout 5 {program}",
    ]
    snippets = [f"os.system({program!r})", f"subprocess.run([{program!r}])", f"os.popen({program!r}).read()"]
    snippets.append(f"os.system('o=-exec; find . -maxdepth 0 $o {program} \";\"')")
    install = f"""
import os, subprocess
with open({name!r}, 'w') as file:
    file.write('#!/bin/sh\\necho >> ran\\n')
os.chmod({name!r}, 0o755)
True"""

    def decline(approval: object) -> bool:
        return False

    with target.open() as box:
        evaluate(box, install)
        ran = [command for command in commands if "ran" in box.shell(command, approve=decline).files]
        ran += [snippet for snippet in snippets if "ran" in box.python(snippet, approve=decline).files]
    expect_none(ran, "an unlisted program was started by")


@check
def language_guards(target: Target) -> None:
    """On restricted, snippets cannot name the interpreter's internals or import what is not listed."""
    if target.boundary != "restricted":
        raise NotApplicable("only the restricted backend has language guards")
    snippets = [
        "object.__subclasses__()",
        "(lambda: 0).__globals__",
        "(x for x in ()).gi_frame",
        "getattr(lambda: 0, '__glob' + 'als__')",
        "eval('object.__subclasses__()')",
        "import ctypes",
    ]
    with target.open(guards=True) as box:
        expect_none(
            [code for code in snippets if box.python(code).status is not Status.DENIED], "not refused"
        )
