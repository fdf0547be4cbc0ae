"""What an engine is asked for, and the check that it granted it."""

import os
import re
from dataclasses import dataclass
from typing import Any

from ...errors import CannotStart, SandboxError
from ...text import printable
from .. import zones
from ..jail import BOOT, CPUS, PYTHON_OPTIONS, WORKSPACE, NoMounts, Spec
from . import binds
from .engine import Engine

LABEL = "sandcell"
_FINDS_LOCALHOST = "sandcell.finds-localhost"  # the label of an image that needs no /etc/hosts
Json = dict[str, Any]
_OWN_MEMORY, _OWN_PROCESSES = 96 << 20, 5  # for init, the supervisor, standbys and the starter
_RUNTIME_PROCESSES = 256  # gVisor's own threads count against the container, and it dies without them
_PLAIN_RUNTIMES = ("runc", "crun", "io.containerd.runc.v2", "nvidia")
# Each limit's name, its field in a container's settings, and its flag in the engine's `info`.
_LIMITS = [
    ("memory", "Memory", "MemoryLimit"),
    ("swap", "MemorySwap", "SwapLimit"),
    ("processes", "PidsLimit", "PidsLimit"),
    ("CPU", "CpuQuota", "CpuCfsQuota"),
]
# Other warnings, such as of an image for another processor, take nothing away.
_DROPPED = re.compile(r"limit|discard|ignor|cgroup|not support|unsupported", re.IGNORECASE)
# Podman fills a new tmpfs with what it covers, unless told not to.
_PODMAN_COVER = "ro,notmpcopyup,size=65536"


@dataclass(frozen=True)
class Abilities:
    rootless: bool
    seccomp: bool  # whether it puts a filter as strict as Docker's on a container
    other_runtime: bool  # such as gVisor
    selinux: bool


def abilities(engine: Engine, runtime: str | None = None) -> Abilities:
    """Returns what the engine can do. Raises CannotStart if it cannot hold a sandbox."""
    info = engine.api.info()
    if info.get("OSType", "linux") != "linux":
        raise CannotStart("This engine does not run Linux containers. Switch it to Linux containers.")
    options = [each.split(",") for each in info.get("SecurityOptions") or ()]
    filters = any("name=seccomp" in each and "profile=unconfined" not in each for each in options)
    other_runtime = (runtime or info.get("DefaultRuntime") or "runc") not in _PLAIN_RUNTIMES
    able = Abilities(
        rootless=["name=rootless"] in options,
        # Podman's filter lets a container make user namespaces, and gVisor passes over the engine's.
        seccomp=filters and not engine.is_podman and not other_runtime,
        other_runtime=other_runtime,
        selinux=["name=selinux"] in options,
    )
    # Podman's flags do not tell what a container will get. The container's settings do.
    if not engine.is_podman and (missing := [name for name, _, flag in _LIMITS if not info.get(flag)]):
        raise _unlimited(able, missing, [])
    return able


def request(engine: Engine, able: Abilities, spec: Spec, image: str) -> Json:
    """The body of a request to create the container. It takes no proxy from the user's Docker settings."""
    if spec.mounts and not engine.is_local:
        raise NoMounts("A remote engine cannot mount this machine's folders. Use files= (--file).")
    user, group, other_groups = binds.reader(spec, able.rootless)
    owner = "U,notmpcopyup" if engine.is_podman else f"uid={user},gid={group}"
    scratch = f"rw,exec,nosuid,nodev,size={spec.disk_backstop},mode=700,{owner}"
    # A save may use twice the limit, and a tmpfs counts as memory.
    memory = (2 * spec.limits.memory_mb << 20) + spec.disk_backstop + _OWN_MEMORY
    settings: Json = {
        "NetworkMode": "none",
        "IpcMode": "private",
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "Init": not able.other_runtime,  # an older gVisor lets the supervisor adopt orphans only as process 1
        "Memory": memory,
        "MemorySwap": memory,
        "CpuPeriod": 100_000,
        "CpuQuota": CPUS * 100_000,
        "PidsLimit": spec.limits.processes + _OWN_PROCESSES + _RUNTIME_PROCESSES * able.other_runtime,
        "Tmpfs": dict.fromkeys((WORKSPACE, "/tmp", "/dev/shm"), scratch),
        "Mounts": binds.mounts(spec),
        "GroupAdd": list(map(str, other_groups)),
        "LogConfig": {"Type": "none"},  # or all output would also go to the host's disk
        "AutoRemove": True,
        "Runtime": spec.runtime or "",
    }
    if (
        spec.network and not engine.is_podman
    ):  # the host's domains would be added to the names that code asks for
        settings |= {"Dns": ["127.0.0.1"], "DnsSearch": ["."]}
    if spec.mounts and able.selinux:  # the other way to read a mount is to relabel the user's files
        settings["SecurityOpt"].append("label=disable")
    environment = spec.environment()
    body = {
        "Image": image,
        "Entrypoint": ["python3", *PYTHON_OPTIONS, "-c", _zone_fallback(environment["TZ"]) + BOOT],
        "User": f"{user}:{group}",
        "Hostname": "sandbox",
        "WorkingDir": "/",
        "Env": [f"{name}={value}" for name, value in environment.items()],
        # Standard input closes when the host goes, which ends the guest.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": {LABEL: str(os.getpid())},
        "HostConfig": settings,
    }
    described = engine.api.inspect_image(image)["Config"]  # type: ignore[no-untyped-call]
    if engine.is_podman:
        _adapt_to_podman(body, described.get("Env") or [])
    elif _FINDS_LOCALHOST in (described.get("Labels") or ()) and not able.other_runtime:
        # The runtime still makes a network of only the loopback. The engine's own setup of it, which is
        # half of a start, adds nothing but /etc/hosts.
        body["NetworkDisabled"] = True
    return body


def require_limits(able: Abilities, asked: Json, created: Json, inspected: Json) -> None:
    """Checks that the engine has applied the limits.

    It drops one that it cannot hold, and each kind of engine shows that in another place.
    """
    wanted = asked["HostConfig"]
    granted = inspected.get("HostConfig") or {}
    warnings = [each for each in created.get("Warnings") or () if _DROPPED.search(each)]
    dropped = [name for name, field, _ in _LIMITS if not 0 < (granted.get(field) or 0) <= wanted[field]]
    if dropped or warnings:
        raise _unlimited(able, dropped, warnings)


def _zone_fallback(zone: str) -> str:
    """Code that takes the zone's rule for its name, in an image that has no file of that name."""
    file = f"{zones.SYSTEM_ZONES}/{zone}"
    rule = zones.as_rule(zone)
    return f"import os,time;os.path.exists({file!r}) or os.environ.update(TZ={rule!r});time.tzset();"


def _unlimited(able: Abilities, dropped: list[str], warnings: list[str]) -> SandboxError:
    remedy = (
        "A rootless engine needs cgroup v2, with `Delegate=cpu memory pids` for systemd's user@.service"
        if able.rootless
        else "Boot its machine with cgroup v2, or with `cgroup_enable=memory swapaccount=1`"
    )
    said = f" It says: {printable(' '.join(warnings))}" if warnings else ""
    what = f"limit {', '.join(dropped)}" if dropped else "hold every limit"
    return CannotStart(f"The engine cannot {what}.{said} {remedy}. Or use another backend.")


def _adapt_to_podman(body: Json, image_environment: list[str]) -> None:
    settings = body["HostConfig"]
    if settings["Runtime"]:  # it would be passed over, and the boundary be weaker than was asked for
        raise CannotStart(
            "Podman takes no runtime through its socket. Set `runtime` in its containers.conf instead."
        )
    for mount in settings["Mounts"]:
        # Podman joins a mount's fields with commas, so a file's name could add fields of its own.
        for path in (mount.get("Source", ""), mount["Target"]):
            if re.search('[,"\r\n]', path) or (mount["Type"] == "tmpfs" and ":" in path):
                raise NoMounts(
                    f"Podman cannot mount or hide {printable(path)}, for the punctuation in its name. "
                    "Rename it, or use files= (--file)."
                )
    # Beside a read-only root it adds writable folders of no set size, and on RHEL the host's subscription.
    covered = ["/run", "/run/secrets", "/var/tmp"]
    covered += [mount["Target"] for mount in settings["Mounts"] if mount["Type"] == "tmpfs"]
    settings["Tmpfs"] |= dict.fromkeys(covered, _PODMAN_COVER)
    settings["Mounts"] = [mount for mount in settings["Mounts"] if mount["Type"] != "tmpfs"]
    # Its containers.conf may have other defaults: the host's namespaces, and more variables.
    settings["PidMode"] = settings["UTSMode"] = "private"
    body["UnsetEnvAll"], body["Env"] = True, [*image_environment, *body["Env"]]
