"""Reads `--secret NAME@HOST`. The value comes from the environment, since other users can see a flag."""

import os
from typing import TYPE_CHECKING

from .report import CommandError

if TYPE_CHECKING:
    from sandbox import Secret


def secrets_from(flags: list[str]) -> "dict[str, Secret]":
    """Returns the secrets that the flags name. A name may be given again, for another host."""
    if not flags:
        return {}
    from sandbox import Secret

    hosts: dict[str, list[str]] = {}
    for flag in flags:
        name, _, host = flag.partition("@")
        if not (name.isidentifier() and host):  # it is not shown, as it may hold the value itself
            raise CommandError(
                "--secret takes NAME@HOST, where NAME is an environment variable with the value"
            )
        hosts.setdefault(name, []).append(host)
    secrets = {}
    for name, own_hosts in hosts.items():
        if not os.environ.get(name):
            raise CommandError(
                f"the environment variable of the --secret for {own_hosts[0]} is not set, or is empty"
            )
        try:
            secrets[name] = Secret(os.environ[name], own_hosts)
        except ValueError as error:
            raise CommandError(f"--secret {name}: {error}") from None
    return secrets
