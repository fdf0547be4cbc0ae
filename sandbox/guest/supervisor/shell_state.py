"""Carries the folder and variables between commands: one bash reports them, and the next is given them.

Neither a report nor a saved state is trusted. A variable comes back only if this policy could have set it.
"""

import os

from ...wire import variables
from ...wire.messages import GuestConfig, RunShell, ShellVariable, TerminalState, Trust
from .. import libraries

MAX_BYTES = 100_000  # of all variables together; each value costs a little more than its length
MAX_REPORT_BYTES = 20 * MAX_BYTES
_KEPT_SETTINGS = sorted(variables.SETTINGS | variables.SHELL_SETTINGS)
_SIGNS_OF_CHANGE = ("cd", "read", variables.PREFIX, *_KEPT_SETTINGS)
_EVERY_NAME = " ".join(
    f'"${{!{letter}@}}"' for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
)
# Bash sets these anew each time, or evaluates what they are given.
_TRANSIENT = (variables.FIXED - {"HOME", "PATH", "TMPDIR", "USER"}) | {"OPTIND", "OPTERR", "PS4", "SHELLOPTS"}
_TRANSIENT_STARTS = ("BASH", "COMP_", "DIRSTACK", "FUNCNAME", "HISTCMD", "MAILCHECK")


def may_change(request: RunShell, state: TerminalState, config: GuestConfig) -> bool:
    """Whether a script can change the state. If not, bash saves a fork by becoming its last program."""
    return (
        request.trust != "rules"
        or request.checks_later  # a person may edit what runs
        or any(sign in request.script for sign in _SIGNS_OF_CHANGE)
        or not os.path.isdir(os.path.join(config.workspace, state.folder))
    )


def reporter(trust: Trust, fd: int) -> str:
    """Returns bash that writes at its end the folder, and each variable's name, attributes and values."""
    names = _EVERY_NAME if trust == "all" else f'"${{!{variables.PREFIX}@}}" {" ".join(_KEPT_SETTINGS)}'
    return (
        "__report() { set +eux; printf '%s\\0' \"$PWD\"; local -n __v; "
        f'for __v in {names}; do [[ ${{__v+set}} ]] || continue; local __all=("${{__v[@]}}"); '
        f"if (( ${{#__v}} > {MAX_BYTES} )); then printf '%s\\0' \"${{!__v}}\" large 0; "
        'else printf \'%s\\0\' "${!__v}" "${__v@a}" "${#__all[@]}" "${__all[@]}"; fi; done; printf .; }; '
        f"trap '{{ __report; }} >&{fd} 2>/dev/null' EXIT; "
    )


def read(
    report: bytes, before: TerminalState, config: GuestConfig, trust: Trust
) -> tuple[TerminalState, str]:
    """Parses a report. Returns the new state, and a note on what did not fit."""
    folder, *fields = map(os.fsdecode, report.split(b"\0"))
    if not folder.startswith("/") or len(folder) > 4096:
        return before, ""
    state = TerminalState(folder=os.path.relpath(folder, config.workspace), variables=before.variables)
    if fields[-1:] != ["."]:
        return state, f"The variables are as they were before: only {MAX_BYTES:,} bytes of them can last."
    given = libraries.without_packages(os.environ)
    found = []
    dropped = []
    at = 0
    while at + 3 < len(fields) and fields[at + 2].isdecimal() and len(fields[at + 2]) < 10:
        name = fields[at]
        attributes = fields[at + 1]
        count = int(fields[at + 2])
        values = fields[at + 3 : at + 3 + count]
        at = at + 3 + count
        name = name if trust == "all" else name.removeprefix(variables.PREFIX)
        if len(values) == 1:
            if not (own := libraries.without_packages({name: values[0]})):
                continue
            values = [own[name]]
        is_as_given = values == [given.get(name, " \t\n" if name == "IFS" else None)]
        if attributes == "large":
            dropped.append(name)
        elif not is_as_given and "A" not in attributes:  # an associative array would lose its keys
            found.append(ShellVariable(name=name, values=values, exported="x" in attributes))
    state.variables, too_large = _fitting([each for each in found if _may_restore(each, trust)])
    if dropped := dropped + too_large:
        return (
            state,
            f"Too large to last (the limit is {MAX_BYTES:,} bytes), so unset: {', '.join(dropped[:9])}",
        )
    return state, ""


def with_packages(state: TerminalState, live_folder: str) -> TerminalState:
    """Returns the state with this guest's added packages in the search paths that a command has set."""
    own = {each.name: each.values[0] for each in state.variables if len(each.values) == 1}
    own = libraries.with_venv(own)
    own |= libraries.live_variables(live_folder, own, with_programs=True)
    found = [
        ShellVariable(name=each.name, values=[own[each.name]], exported=each.exported)
        if len(each.values) == 1
        else each
        for each in state.variables
    ]
    return TerminalState(folder=state.folder, variables=found)


def restore(state: TerminalState, trust: Trust) -> tuple[str, list[str]]:
    """Returns bash that sets the variables, and the arguments from which it takes their values."""
    code = ""
    values: list[str] = []
    for each in _fitting([each for each in state.variables if _may_restore(each, trust)])[0]:
        name = each.name if trust == "all" else variables.in_bash(each.name)
        first = len(values) + 1
        is_array = len(each.values) != 1
        code += f'{name}=("${{@:{first}:{len(each.values)}}}"); ' if is_array else f"{name}=${{{first}}}; "
        if each.exported and (trust == "all" or name in variables.SETTINGS):
            code += f"export {name}; "
        values += each.values
    if code:
        code += "set --; "
    return code, values


def folder_of(state: TerminalState, config: GuestConfig) -> str:
    folder = os.path.normpath(os.path.join(config.workspace, state.folder))
    is_inside = any(f"{folder}/".startswith(f"{writable}/") for writable in config.writable)
    return folder if is_inside and "\0" not in folder else config.workspace


def _may_restore(variable: ShellVariable, trust: Trust) -> bool:
    name = variable.name
    values = variable.values
    try:
        if not variables.is_name(name) or any(b"\0" in os.fsencode(value) for value in values):
            return False
    except UnicodeError:
        return False
    if trust == "all":
        return name not in _TRANSIENT and not name.startswith(_TRANSIENT_STARTS)
    if name in _KEPT_SETTINGS:
        return len(values) == 1 and variables.may_hold(name, values[0])
    return name not in variables.FIXED


def _fitting(found: list[ShellVariable]) -> tuple[list[ShellVariable], list[str]]:
    """Returns the smallest variables that fit together, and the names of the rest."""

    def size(variable: ShellVariable) -> int:  # a name also takes room in the script, which has less
        return 5 * (len(variable.name) + 30) + sum(len(os.fsencode(value)) + 1 for value in variable.values)

    kept = []
    left = []
    room = MAX_BYTES
    for variable in sorted(found, key=size):
        room -= size(variable)
        if room >= 0:
            kept.append(variable)
        else:
            left.append(variable.name)
    return kept, left
