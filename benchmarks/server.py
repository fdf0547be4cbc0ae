"""`sandcell serve` and its own client over loopback, beside a real Jupyter Server.

python benchmarks/server.py [--backend NAME]
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable

from jupyter_server import Address, Kernel, jupyter_server, listening
from measure import Samples, table

from sandbox import Sandbox

OURS, JUPYTER, QUICK = "Sandbox(url=)", "Jupyter Server", "Jupyter Server, quick ACKs"


def remote(server: Address) -> Sandbox:
    return Sandbox(url=f"http://127.0.0.1:{server.port}", token=server.token)


def timed(run: Callable[[], object], expected: str) -> float:
    began = time.perf_counter()
    got = run()
    took = (time.perf_counter() - began) * 1000
    if got != expected:
        raise RuntimeError(f"expected {expected!r}, and got {got!r}")
    return took


def speed(server: Address, backend: str, sessions: int) -> None:
    with jupyter_server() as jupyter:
        with (
            remote(server) as box,
            Sandbox(backend) as local,
            Kernel(jupyter) as kernel,
            Kernel(jupyter, quick_acks=True) as quick,
        ):
            runs: dict[str, tuple[Callable[[str], object], int]] = {
                OURS: (lambda code: box.python(code).value, 100),
                "Sandbox(), with no server": (lambda code: local.python(code).value, 100),
                JUPYTER: (kernel.run, 10),
                QUICK: (quick.run, 50),
            }
            calls: Samples = {name: [] for name in runs}
            for turn in range(6):  # in turns, so that all meet the same noise; the first only warms up
                for name, (run, count) in runs.items():
                    times = [timed(lambda: run(f"{n} + 1"), str(n + 1)) for n in range(count)]  # noqa: B023
                    calls[name] += times if turn else []
        table("A small call", calls, [JUPYTER, QUICK])

        starts: Samples = {OURS: [], JUPYTER: []}
        for _ in range(sessions):
            with contextlib.ExitStack() as stack:
                starts[JUPYTER].append(timed(lambda: stack.enter_context(Kernel(jupyter)).run("1 + 1"), "2"))
            for _ in range(10):
                with contextlib.ExitStack() as stack:
                    start = stack.enter_context
                    starts[OURS].append(timed(lambda: start(remote(server)).python("1 + 1").value, "2"))  # noqa: B023
        table("A new session, to its first result", starts, [JUPYTER])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="bubblewrap")
    parser.add_argument("--sessions", type=int, default=8, help="new kernels to time")
    arguments = parser.parse_args()
    os.environ.pop("SANDCELL_URL", None)
    command = [sys.executable, "-m", "sandbox.agent.cli", "serve", "--backend", arguments.backend, "--port"]
    with listening(command, "SANDCELL_TOKEN") as server:
        speed(server, arguments.backend, arguments.sessions)


if __name__ == "__main__":
    main()
