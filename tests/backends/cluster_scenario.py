"""Runs in a network namespace with only loopback: three Ray nodes, one of which is killed during a batch."""

import fcntl
import json
import socket
import struct
import sys
import threading
import time

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # brings loopback up

import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

from sandbox import PackageError, Pool, Sandbox  # noqa: E402
from sandbox.backends.ray.cluster import Cluster as Launcher  # noqa: E402
from sandbox.guest.linux import processes  # noqa: E402
from sandbox.verify import CHECKS, Target  # noqa: E402

node = {"object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node})
try:
    workers = [cluster.add_node(num_cpus=1, **node) for _ in range(2)]
    ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
    target = Target(sys.argv[1], launcher=Launcher().launch)
    wanted = ("unshared_files", "network", "host_processes", "memory_limit", "privileges")
    wanted += ("only_listed_hosts", "secrets_stay_out")
    checks = {
        check.name: (outcome := check.run(target)).passed and not outcome.skipped
        for check in CHECKS
        if check.name in wanted
    }
    with Sandbox(sys.argv[1], packages=["demo"], launcher=Launcher().launch) as box:
        checks["packages"] = box.python("import demo").ok
        job = box.start("read -r word; echo $word; wc $word")  # which asks the host as it runs
        job.write("absent\n")
        checks["jobs"] = job.wait(60) == 1 and job.read().startswith("absent\nwc: ")
        box.python("data = bytes(range(256)) * 5000")
        with box.fork(count=1, packages=[])[0] as twin:
            checks["forks"] = twin.python("data == bytes(range(256)) * 5000").value == "True"
    try:
        Sandbox(sys.argv[1], packages=["absent"], launcher=Launcher().launch).close()
    except PackageError:
        checks["typed_error"] = True
    started, killed = [], threading.Event()

    def hold(number: int) -> None:
        """Keeps the first four calls, two on each node, running until the node is dead."""
        started.append(number)
        killed.wait(60)

    def kill_a_node():
        deadline = time.monotonic() + 60
        while len(started) < 4 and time.monotonic() < deadline:
            time.sleep(0.05)
        # As when a machine is lost: its workers and their sandboxes go at the same moment.
        raylet = workers[0].all_processes["raylet"][0].process.pid
        processes.kill([process.pid for process in processes.descendants(raylet)])
        cluster.remove_node(workers[0], allow_graceful=False)
        killed.set()

    threading.Thread(target=kill_a_node).start()
    with Pool(4, ray=True, backend=sys.argv[1], functions=[hold]) as pool:
        for _ in range(600):
            time.sleep(0.1 * (pool.warm < 4))
        results = pool.map([f"hold({number})\n{number} * 2" for number in range(16)], timeout=90)
        verdicts = pool.judge(["print(int(input()) * 2)", "print(2)"], [("1", "2"), ("2", "4")])
    checks["judge"] = [verdict.status for verdict in verdicts] == ["passed", "wrong_answer"]
    outcomes = [[result.status, result.state, result.value] for result in results]
    print(json.dumps({"checks": checks, "started": started, "outcomes": outcomes}))
finally:
    ray.shutdown()
    cluster.shutdown()
