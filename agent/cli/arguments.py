"""The command line's grammar."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from sandbox import Limits
from sandbox.backends import NAMES, remote
from sandbox.server.quotas import Quotas

from .report import note

LIMITS = {
    "timeout": "seconds for each call",
    "memory_mb": "memory of the whole sandbox",
    "processes": "processes and threads at once",
    "disk_mb": "size of the workspace",
    "output_chars": "output kept from each call",
    "background_seconds": "processor time between calls, after which background work is paused",
    "job_seconds": "how long jobs run on while the sandbox is not used",
    "connections": "connections to listed hosts at once",
    "network_mb": "what they may move in each call",
}

_QUOTAS = {
    "sessions": "sessions awake at once",
    "token_sessions": "the same, for each token",
    "token_calls": "one token's calls that run at once; others wait",
    "waiting_calls": "calls of one session that run or wait",
    "request_mb": "size of one request",
    "idle_seconds": "how long a session is unused before it sleeps in the store",
    "keep_hours": "how long it sleeps before it is deleted",
}
_NEVER_EMPTY = (
    "policy runtime image audit output model base_url name resume url host tokens store tls_cert tls_key"
)

EXAMPLES = """examples:
  sandcell ask "Which region sold most?" -f sales.csv
  sandcell chat --project .
  sandcell python '2 ** 100'
  sandcell shell 'wc -l *.csv' -f .

`sandcell COMMAND --help` lists a command's options."""


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):
            message += "; put the input in quotes, and repeat -f for each file"
        note(f"error: {message} (see `{self.prog} --help`)")
        self.exit(2)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses the command line. The result's `run` names the module and function of the command."""
    parser = _ArgumentParser(
        prog="sandcell",
        description="A Python and terminal agent that runs everything in a sandbox.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.set_defaults(run=("machine", "version"), verbose=False)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=(module, name))
        sub.add_argument("-v", "--verbose", action="store_true", help="say what goes on, on standard error")
        return sub

    ask = command("ask", "ask", "answer one question by running code")
    chat = command("chat", "chat", "hold a conversation that keeps its variables and files")
    sessions = command(
        "sessions", "record", "list or delete the chats that are kept, or manage a server's sessions"
    )
    python = command("python", "direct", "run one Python snippet, with no model")
    shell = command("shell", "direct", "run one allow-listed command, with no model")
    build = command("build", "machine", "build the Docker image")
    doctor = command("doctor", "machine", "say which backends work here, and how to get the others")
    verify = command("verify", "machine", "check that the sandbox keeps its security promises")
    mcp = command("mcp", "machine", "serve the sandbox's tools over MCP on standard input and output")
    serve = command(
        "serve", "serve", "give sandboxes to other programs, over plain HTTP, MCP or Jupyter's API"
    )

    for sub, name in (ask, "QUESTION"), (python, "CODE"), (shell, "COMMAND"):
        sub.add_argument("input", nargs="?", metavar=name, help="read from standard input if left out, or -")
    for sub in ask, python, shell, doctor, verify, sessions:
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    for sub in ask, chat:
        _add_model(sub)
    for sub in ask, chat, python, shell:
        sub.add_argument(
            "--approve", action="store_true", help="show each input and wait for yes, no or an edit"
        )
        sub.add_argument(
            "-o",
            "--output",
            default="sandcell-output",
            metavar="FOLDER",
            help="where new and changed files are saved, overwriting nothing (default: ./%(default)s)",
        )
    for sub in ask, chat, python, shell, mcp, serve:
        _add_files_and_limits(sub)
    for sub in ask, chat, python, shell, mcp, serve, verify:
        _add_boundary(sub, may_be_remote=sub is not serve)
    _add_saving(chat)
    _add_serving(serve)
    sessions.add_argument("action", nargs="?", choices=["list", "delete", "interrupt", "end"], default="list")
    sessions.add_argument("names", nargs="*", metavar="NAME", help="at a server: SESSION or TOKEN/SESSION")
    sessions.add_argument(
        "--url", help="list, interrupt or end the sessions of this server, with SANDCELL_TOKEN"
    )
    mcp.add_argument("--output", metavar="FOLDER", help="save the files that each step makes there")
    doctor.add_argument("--image", help="the Docker image to look for")
    build.add_argument(
        "--image", help="the tag to give it (default: the one that the docker backend looks for)"
    )
    build.add_argument(
        "--base-image", metavar="IMAGE", help="a Debian image to start from, such as a mirror's"
    )
    build.add_argument(
        "--apt",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="add Debian packages, such as nodejs",
    )
    build.add_argument("--network", help="the network for the build's downloads, such as host")

    arguments = parser.parse_args(argv)
    for name in _NEVER_EMPTY.split():
        if getattr(arguments, name, None) == "":  # a variable that is not set must not mean the default
            parser.error(f"--{name.replace('_', '-')} is empty")
    if arguments.command == "sessions" and arguments.url:
        arguments.run = ("server_sessions", "sessions")
    elif arguments.command == "sessions" and arguments.action in ("interrupt", "end"):
        parser.error(f"`sessions {arguments.action}` needs the --url of a server")
    arguments.limits_given = {name for name in LIMITS if getattr(arguments, name, None) is not None}
    for name in LIMITS.keys() - arguments.limits_given:
        setattr(arguments, name, getattr(Limits(), name))
    if not arguments.command and not arguments.version:
        parser.exit(2, parser.format_help())
    return arguments


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "model", "Flags come first, then the environment, then ./.env."
    ).add_argument
    add("-m", "--model", help="a name at the endpoint, provider:model, or local (OPENAI_MODEL_NAME)")
    add("--base-url", metavar="URL", help="an OpenAI-compatible endpoint (OPENAI_API_BASE, OPENAI_BASE_URL)")
    add("--api-key", metavar="KEY", help="other users can see a flag: prefer OPENAI_API_KEY")
    add("--extra-body", metavar="JSON", type=_json_object, help="more fields for each request")
    add("--system", metavar="TEXT", help="your own instructions, added to the prompt")
    add("--protocol", choices=["auto", "native", "text"], default="auto", help="how the model calls tools")
    add("--max-steps", metavar="N", type=_count, help="the most steps for one question")
    add("--tries", metavar="N", type=_count, default=1, help="up to N tries at a question; most votes wins")
    add(
        "--context-tokens",
        metavar="N",
        type=_count,
        help="the model's context; old turns are summarised to fit",
    )


def _add_saving(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("keeping", "A chat is kept with its variables and files.")
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", nargs="?", const=True, metavar="NAME", help="go on with a chat; by default the latest")
    add("--name", help="a name for this chat (default: the date and time)")
    add("--no-save", action="store_true", help="keep nothing of it, nor the lines typed")
    group.add_argument(
        "--store-mb", metavar="N", type=_count, default=4096, help="room for all chats (default: %(default)s)"
    )


def _add_serving(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "listening", "The token is SANDCELL_TOKEN, or else a new one that is printed."
    ).add_argument
    add("--port", type=_port, default=8765, help="0 takes any that is free (default: %(default)s)")
    add(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="beyond loopback it needs TLS or --behind-proxy",
    )
    add(
        "--tokens",
        metavar="FILE",
        help="several tokens instead: a name, a token and perhaps `admin` on each line",
    )
    add("--tls-cert", metavar="FILE", help="the certificate, as PEM")
    add("--tls-key", metavar="FILE", help="its key, unless it is in the same file")
    add("--behind-proxy", action="store_true", help="a proxy in front provides TLS")
    for flag, metavar, meaning in (
        ("--allow-host", "NAME", "a name by which clients reach the server"),
        ("--allow-origin", "URL", "an Origin header to accept"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{meaning}; repeatable")
    add(
        "--file-links",
        metavar="URL",
        help="give Jupyter cells' files links, under this address of the server",
    )
    add = parser.add_argument_group("sessions").add_argument
    add("--store", metavar="FOLDER", help="keep sessions there, also through a restart")
    add("--store-mb", metavar="N", type=_count, default=4096, help="its size (default: %(default)s)")
    add(
        "--allow-projects",
        action="store_true",
        help="fetch whatever a client's project needs from this machine's index; needs --shell all",
    )
    add(
        "--function-calls",
        metavar="N",
        type=partial(parse_limit, "function_calls"),
        default=Limits().function_calls,
        help="one snippet's calls of host functions (default: %(default)s)",
    )
    for name, meaning in _QUOTAS.items():
        add(
            f"--{name.replace('_', '-')}",
            metavar="N",
            type=_positive_number if name in ("idle_seconds", "keep_hours") else _count,
            default=getattr(Quotas(), name),
            help=f"{meaning} (default: {getattr(Quotas(), name) or 'with several tokens, 4 a core, or 16'})",
        )


def _add_files_and_limits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("files", "The sandbox sees nothing else of yours.").add_argument
    add(
        "-f",
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help="copy a file or folder in; repeatable",
    )
    add("--project", metavar="FOLDER", help="copy a project in, install what it needs, and allow its tests")
    add(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out what matches, as in a .gitignore; repeatable",
    )
    add("--mount", action="append", default=[], metavar="FOLDER", help="show a folder read-only; repeatable")
    add("--audit", metavar="FILE", help="append one JSON line for each call to this log")
    parser.add_argument(
        "--functions",
        action="append",
        default=[],
        metavar="FILE.py",
        help="let snippets call this file's public functions, which run outside the sandbox; repeatable",
    )
    add = parser.add_argument_group("limits").add_argument
    for name, meaning in LIMITS.items():
        add(
            f"--{name.replace('_', '-')}",
            metavar="N",
            type=partial(parse_limit, name),
            help=f"{meaning} (default: {getattr(Limits(), name)})",
        )


def _add_boundary(parser: argparse.ArgumentParser, may_be_remote: bool) -> None:
    add = parser.add_argument_group("sandbox").add_argument
    if may_be_remote:
        add("--url", help="run at a `sandcell serve` (SANDCELL_URL); its token is SANDCELL_TOKEN")
    names = ["auto", *NAMES, remote.NAME] if may_be_remote else ["auto", *NAMES]
    add("--backend", choices=names, default="auto", help="auto takes the first that works here")
    add("--image", help="the Docker image; any with Python 3.11 or later works")
    add("--runtime", help="the Docker runtime, such as runsc")
    add(
        "--with",
        dest="packages",
        action="append",
        default=[],
        metavar="NAME",
        help="add a library, such as scikit-learn or 'polars>=1'; repeatable",
    )
    add(
        "--net",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="let code reach this host, such as api.example.com or '*.example.org'; repeatable",
    )
    add(
        "--secret",
        action="append",
        default=[],
        metavar="NAME@HOST",
        help="put this environment variable into requests to that host, unseen by the code; repeatable",
    )
    add("--shell", choices=["inspect", "all"], default="inspect", help="all: bash runs any command")
    add("--allow-tests", action="store_true", help="let the terminal run pytest, unittest and npm test")
    add("--policy", metavar="FILE", help="a TOML file that shapes the terminal's allow-list")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text!r}")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"needs a number from 0 to 65535, not {text!r}")
    return int(text)


def _positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")


def parse_limit(name: str, text: str) -> float:
    try:
        number = float(text) if name in ("timeout", "background_seconds", "job_seconds") else _count(text)
        options: dict[str, Any] = {name: number}
        Limits(**options)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix(f"{name} ")) from None
    return number


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("""needs a JSON object, such as '{"enable_search": true}'""")
