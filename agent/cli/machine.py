"""The commands that look after an installation: `build`, `doctor`, `verify`, `mcp` and `--version`."""

import logging
import signal
from argparse import Namespace
from dataclasses import asdict

from sandbox.backends import NAMES, remote
from sandbox.doctor import advice, mechanism, probe
from sandbox.text import printable

from .report import note, print_json
from .workspace import boundary_options, sandbox_options


def version(arguments: Namespace) -> int:
    from importlib import metadata

    print("sandcell", metadata.version("sandcell"))
    return 0


def build(arguments: Namespace) -> int:
    from sandbox.backends.docker.image import build_image

    def progress(line: str) -> None:
        print(printable(line.rstrip()), flush=True)

    tag = build_image(arguments.image, arguments.base_image, arguments.network, progress, arguments.apt)
    note(f"built {tag}")
    return 0


def doctor(arguments: Namespace) -> int:
    server = [remote.NAME] if remote.is_wanted({}) else []
    problems = {name: probe(name, image=arguments.image) for name in (*NAMES, *server)}
    remarks = {name: None if problem else advice(name, arguments.image) for name, problem in problems.items()}
    candidates = server or (["docker"] if arguments.image else NAMES)
    chosen = next((name for name in candidates if problems[name] is None), None)
    if arguments.json:
        backends = {
            name: {"works": problem is None, "problem": problem}
            | ({} if problem else {"limits": mechanism(name)})
            | ({"advice": remarks[name]} if remarks[name] else {})
            for name, problem in problems.items()
        }
        print_json({"auto": chosen, "backends": backends})
    else:
        for name, problem in problems.items():
            works = f"works, but {remarks[name]}" if remarks[name] else "works"
            print(f"{name:<11} {printable(f'unavailable: {problem}' if problem else works)}")
            if not problem:
                print(f"{'':<11} limits: {printable(mechanism(name))}")
        print(
            f"\n--backend auto chooses {chosen}." if chosen else "\n--backend auto has nothing to choose yet."
        )
    return 0 if chosen else 1


def verify(arguments: Namespace) -> int:
    from sandbox.verify import CHECKS, Target

    target = Target(**boundary_options(arguments))
    note(f"checking the {target.backend} backend")
    if not arguments.verbose:  # The secrets that it withholds here are canaries.
        logging.getLogger("sandcell").setLevel(logging.ERROR)
    width = max(len(check.name) for check in CHECKS)
    outcomes = []
    for check in CHECKS:
        outcomes.append(outcome := check.run(target))
        if not arguments.json:
            verdict = "skip" if outcome.skipped else "pass" if outcome.passed else "FAIL"
            detail = outcome.detail and f"\n      {outcome.detail}"
            print(printable(f"{verdict}  {outcome.name:<{width}}  {outcome.promise}{detail}"), flush=True)
    failed = sum(not outcome.passed for outcome in outcomes)
    skipped = sum(outcome.skipped for outcome in outcomes)
    if arguments.json:
        print_json({"backend": target.backend, "passed": not failed, "checks": list(map(asdict, outcomes))})
    else:
        passed = len(outcomes) - failed - skipped
        print(f"\n{target.backend}: {passed} passed, {failed} failed, {skipped} skipped.")
    return 1 if failed else 0


def mcp(arguments: Namespace) -> int:
    from sandbox.server.mcp.stdio import serve

    # The server's reader cannot be interrupted. Dying at once is clean: the guest ends with its channel.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    logger = logging.getLogger("sandcell")
    logger.setLevel(logging.DEBUG if arguments.verbose else logging.INFO)  # Says which backend `auto` chose.
    logger.propagate = False  # The server logs to standard error too.
    serve(arguments.output, **sandbox_options(arguments))
    return 0
