"""Makes this machine behave as others do, for the sandboxes that a test starts."""

import os
import shlex
import shutil
import sys

from sandbox.backends import booting
from sandbox.backends.local import bubblewrap, host_python

# Each is a real seccomp filter around the whole sandbox.
_UNDER_FILTER = """
import errno, os, sys, pyseccomp as s
outer = s.SyscallFilter(s.ALLOW)
{}
os.execv(sys.argv[1], sys.argv[1:])"""
_NO_NAMESPACES = "outer.add_rule(s.ERRNO(errno.EPERM), 'unshare'); outer.load()"
_A_LISTENER = """outer.add_rule(s.NOTIFY, 'acct'); outer.load()
for fd in range(3, 10):
    try: os.set_inheritable(fd, True)
    except OSError: pass"""


def _under(rules):
    return [sys.executable, "-c", _UNDER_FILTER.format(rules)]


def _as_bwrap(monkeypatch, folder, script):
    (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def forbid_namespaces(monkeypatch):
    """As in a container, for the restricted backend."""
    monkeypatch.setattr(host_python, "COMMAND", [*_under(_NO_NAMESPACES), *host_python.COMMAND])


def forbid_nesting(monkeypatch):
    """As under Ubuntu's AppArmor profile, which gives what bwrap starts no namespaces of its own."""
    monkeypatch.setattr(bubblewrap, "_nests", {})
    change_guest(monkeypatch, "guest.linux.namespaces", "def map_user(*ids): raise PermissionError(1, 'no')")


def take_the_listener(monkeypatch, backend, folder):
    """As WSL 2 does with mirrored networking."""
    if backend == "restricted":
        monkeypatch.setattr(host_python, "COMMAND", [*_under(_A_LISTENER), *host_python.COMMAND])
    else:
        _as_bwrap(
            monkeypatch, folder, f'exec {shlex.join([*_under(_A_LISTENER), shutil.which("bwrap")])} "$@"'
        )


def use_old_bubblewrap(monkeypatch, folder):
    """The real program that SANDCELL_TEST_OLD_BWRAP names, or else today's less the newer options."""
    program = os.environ.get("SANDCELL_TEST_OLD_BWRAP") or shutil.which("bwrap")
    newer = "--size|--perms|--chmod|--clearenv|--disable-userns"
    refuse = f'for word; do case $word in {newer}) echo "bwrap: Unknown option $word" >&2; exit 1; esac; done'
    _as_bwrap(monkeypatch, folder, f'{refuse}\nexec {shlex.quote(program)} "$@"')


def change_guest(monkeypatch, module, more):
    """The guest is sent with `more` at the end of one module."""
    sources = dict(booting.sources())
    sources[module] += f"\n{more}\n"
    monkeypatch.setattr(
        host_python, "COMMAND", [*host_python.COMMAND, os.urandom(4).hex()]
    )  # so, a new template
    monkeypatch.setattr(booting, "sources", lambda: sources)
    monkeypatch.setattr(booting, "_first_words", lambda: (sources["guest.boot"], {}, "another Python"))


def cap_landlock(monkeypatch, version):
    """So that the guest asks for no newer right or scope."""
    change_guest(monkeypatch, "guest.linux.landlock", f"def version(): return {version}")
