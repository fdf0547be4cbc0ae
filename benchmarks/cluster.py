"""What Ray adds to a call and to a batch, beside the same pool without it, and what losing a node costs.

The two nodes run on this machine, in a network of their own with only loopback, so no wire is measured.
"""

import fcntl
import functools
import itertools
import os
import socket
import struct
import sys
import tempfile
import threading
import time
from typing import Any

from measure import (
    ANSWER,
    SNIPPET,
    Samples,
    Stopwatch,
    argument_parser,
    equals,
    table,
    timed,
)

from sandbox import Pool
from sandbox.guest.linux import processes

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
NODE = {"object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
LOCAL, RAY = "without Ray", "on Ray"


def calls(pools: dict[str, Pool], ray: Any) -> None:
    echo = ray.remote(num_cpus=1)(type("Echo", (), {"echo": lambda self, value: value})).remote()
    small: Samples = {LOCAL: [], RAY: [], "a Ray actor that does nothing": []}
    inward: Samples = {LOCAL: [], RAY: []}
    outward: Samples = {LOCAL: [], RAY: []}
    data = os.urandom(20 << 20)
    ray.get(echo.echo.remote(1))
    with pools[LOCAL].take() as near, pools[RAY].take() as far:
        work = [
            lambda: near.python(SNIPPET).stdout.strip() == ANSWER,
            lambda: far.python(SNIPPET).stdout.strip() == ANSWER,
            lambda: ray.get(echo.echo.remote(1)),
        ]
        for _ in range(5):
            for samples, each in zip(small.values(), work, strict=True):
                samples += [timed(each, bool) for _ in range(60)]
        for name, box in [(LOCAL, near), (RAY, far)] * 5:
            inward[name].append(timed(functools.partial(box.write_file, "data", data)))
            outward[name].append(timed(functools.partial(box.read_file, "data"), equals(data)))
    ray.kill(echo)
    table("A small call", small, [LOCAL])
    table("20 MB in", inward, [LOCAL])
    table("20 MB out", outward, [LOCAL])


def batches(pools: dict[str, Pool], count: int) -> None:
    samples: Samples = {name: [] for name in pools}
    for name, pool in [*pools.items()] * 3:
        with Stopwatch() as watch:
            results = pool.map([f"import math; {number} * 2" for number in range(count)], progress=False)
        samples[name].append(watch.milliseconds / count)
        assert [result.value for result in results] == [str(number * 2) for number in range(count)]
    table(f"Each snippet of a batch of {count}, four at a time", samples, [LOCAL])


def lose_a_node(backend: str, cluster: Any, node: Any, count: int) -> None:
    begun: list[tuple[int, float]] = []

    def kill() -> None:
        """As when a machine is lost, its workers and their sandboxes go with it."""
        raylet = node.all_processes["raylet"][0].process.pid
        processes.kill([raylet, *(process.pid for process in processes.descendants(raylet))])
        cluster.remove_node(node, allow_graceful=False)

    def begin(number: int) -> None:
        """Tells the host that a snippet runs."""
        begun.append((number, time.perf_counter()))
        if number == kill_at:
            killer.start()

    print(f"\n### A node killed half-way through a batch of {count} snippets of 50 ms\n")
    print("| | s | lost | wrong | run twice | longest stall, s |\n" + "| --- " * 6 + "|")
    snippets = [f"import time\nbegin({number})\ntime.sleep(0.05)\n{number} * 2" for number in range(count)]
    killer = threading.Thread(target=kill)
    with Pool(4, ray=True, backend=backend, functions=[begin]) as pool:
        for name, kill_at in ("both nodes live", -1), ("one is killed", count // 2):  # noqa: B007
            begun.clear()
            started = time.perf_counter()
            results = pool.map(snippets, progress=False)
            times = sorted([started, *(at for _, at in begun), time.perf_counter()])
            lost = sum(result.state == "lost" for result in results)
            right = sum(result.value == str(number * 2) for number, result in enumerate(results))
            twice = len(begun) - len({number for number, _ in begun})
            stall = max(later - earlier for earlier, later in itertools.pairwise(times))
            wrong = count - lost - right
            print(f"| {name} | {times[-1] - started:.1f} | {lost} | {wrong} | {twice} | {stall:.2f} |")
    killer.join()


def main(backend: str, count: int) -> None:
    fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # brings loopback up
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **NODE}
    )
    try:
        nodes = [cluster.add_node(num_cpus=1, **NODE) for _ in range(2)]
        ray.init(
            address=cluster.address, _node_ip_address="127.0.0.1", logging_level="error", log_to_driver=False
        )
        with Pool(4, backend=backend) as near, Pool(4, ray=True, backend=backend) as far:
            pools = {LOCAL: near, RAY: far}
            for pool in pools.values():
                pool.map(["1"] * 8, progress=False)
            calls(pools, ray)
            batches(pools, count)
        lose_a_node(backend, cluster, nodes[0], count)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    parser = argument_parser(__doc__, backend=True)
    parser.add_argument("--snippets", type=int, default=100, help="in a batch")
    options = parser.parse_args()
    if os.getpid() != 1:
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv])
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder}
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: look for no outside address
        main(options.backend, options.snippets)
