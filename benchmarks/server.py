"""`sandcell serve` and its own client over loopback: beside a real Jupyter Server, and under a crowd.

python benchmarks/server.py [--backend NAME] [--only speed|crowd] [--clients 200] [--rounds 10]
"""

import argparse
import contextlib
import http.client
import multiprocessing
import os
import random
import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier

from jupyter_server import Address, Kernel, jupyter_server, listening
from measure import Samples, table

from sandbox import Sandbox

OURS, JUPYTER, QUICK = "Sandbox(url=)", "Jupyter Server", "Jupyter Server, quick ACKs"
CLIENTS_A_PROCESS, CALLS_A_CLIENT = 10, 20
KILLED_EVERY = 5  # one process in so many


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


def client(server: Address, all_open: Barrier, mid_call: Callable[[], object] | None) -> Counter[str]:
    """Every result holds this client's own secret and its own count, so a crossed or repeated one shows."""
    tally: Counter[str] = Counter()
    secret = secrets.token_hex(8)
    with remote(server) as box:
        box.python(f"secret, n = {secret!r}, 0")
        box.write_file("mine", secret)
        all_open.wait(300)
        for n in range(1, CALLS_A_CLIENT + 1):
            if mid_call and n == CALLS_A_CLIENT // 4:
                box.python("print(1); import time; time.sleep(25)", on_output=lambda text: mid_call())
            heard: list[str] = []
            result = box.python("n += 1; print(secret, n); open('mine').read()", on_output=heard.append)
            is_right = result.stdout == "".join(heard) == f"{secret} {n}\n" and result.value == repr(secret)
            tally["right" if is_right else "wrong"] += 1
            time.sleep(random.random() * 0.02)
    return tally


def clients(server: Address, all_open: Barrier, is_doomed: bool, report: Connection) -> None:
    in_a_call = threading.Barrier(
        CLIENTS_A_PROCESS, action=lambda: report.send(Counter(killed=CLIENTS_A_PROCESS))
    )
    with ThreadPoolExecutor(CLIENTS_A_PROCESS) as threads:
        work = [
            threads.submit(client, server, all_open, in_a_call.wait if is_doomed else None)
            for _ in range(CLIENTS_A_PROCESS)
        ]
        report.send(
            sum((Counter(failed=1) if each.exception() else each.result() for each in work), Counter())
        )


def metric(server: Address, sign: str) -> float:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {server.token}"})
        lines = connection.getresponse().read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if sign in line and line[0] != "#")


def crowd(server: Address, count: int, rounds: int) -> bool:
    print(f"\n### {count} clients at once, one in {KILLED_EVERY} killed mid-call\n")
    print("| round | right | wrong | failed | killed | seconds | left awake | server MB | its descriptors |")
    print("| --- " * 9 + "|")
    forks, is_sound = multiprocessing.get_context("fork"), True
    for number in range(1, rounds + 1):
        groups, began, tally = count // CLIENTS_A_PROCESS, time.monotonic(), Counter[str]()
        all_open, running = forks.Barrier(groups * CLIENTS_A_PROCESS), []
        for index in range(groups):
            ours, theirs = forks.Pipe(duplex=False)
            arguments = server, all_open, index % KILLED_EVERY == 0, theirs
            (process := forks.Process(target=clients, args=arguments)).start()
            theirs.close()
            running.append((index % KILLED_EVERY, process, ours))
        for _, process, ours in sorted(running, key=lambda each: each[0]):  # the doomed first
            tally += ours.recv()
            process.kill()
            process.join()
        seconds, deadline = time.monotonic() - began, time.monotonic() + 30
        while (awake := metric(server, 'state="awake"')) and time.monotonic() < deadline:
            time.sleep(0.2)
        figures = [tally[name] for name in ("right", "wrong", "failed", "killed")]
        memory, descriptors = metric(server, "resident_memory") / 2**20, metric(server, "open_fds")
        row = [number, *figures, f"{seconds:.1f}", f"{awake:.0f}", f"{memory:.1f}", f"{descriptors:.0f}"]
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        is_sound &= not (tally["wrong"] or tally["failed"] or awake)
    return is_sound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="bubblewrap")
    parser.add_argument("--only", choices=["speed", "crowd"])
    parser.add_argument("--sessions", type=int, default=8, help="new kernels to time")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    os.environ.pop("SANDCELL_URL", None)
    command = [sys.executable, "-m", "sandbox.agent.cli", "serve", "--backend", arguments.backend]
    if arguments.only != "crowd":
        with listening([*command, "--port"], "SANDCELL_TOKEN") as server:
            speed(server, arguments.backend, arguments.sessions)
    if arguments.only != "speed":
        # So that the killed clients' sessions go to sleep within the round, and expire within the next two.
        brief = ["--idle-seconds", "8", "--keep-hours", str(30 / 3600)]
        with listening([*command, *brief, "--port"], "SANDCELL_TOKEN") as server:
            return 0 if crowd(server, arguments.clients, arguments.rounds) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
