"""Opens a session at a server, and keeps what it asked for and what was granted."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from ..backends.jail import Jail, Spec
from ..backends.remote import protocol
from ..backends.remote.address import Address
from ..backends.remote.link import ServerLink
from ..backends.zones import host_zone
from ..errors import SandboxError, ServerError, ServerUnavailable, SessionNotFound
from ..limits import Limits, checked_timeout
from ..packages.requirements import checked
from ..policy import Policy
from ..policy.ceiling import within
from ..text import printable
from ..wire.messages import GuestConfig
from .observation import is_plain_path

_LONGEST_DESCRIPTION = 10_000


class Remote:
    """Opens a session, which the first `launch` hands over. Raises SandboxError."""

    def __init__(
        self, address: Address, spec: Spec, policy: Policy, name: str | None = None, create: bool = True
    ) -> None:
        self.address = address
        self.name = name
        self._request = protocol.Open(
            limits=dataclasses.asdict(spec.limits),
            policy=fields_of(policy),
            functions=spec.functions,
            packages=checked(spec.packages),
            imports=spec.imports,
            time_zone=host_zone(),
            hosts=spec.hosts,
        )
        if spec.python_environment:  # an older server knows no such field
            self._request.python_environment = spec.python_environment
        if name is not None:
            self._request.name = name
            self._request.create = create
        link = ServerLink(address, self._request)
        self._unused = [link]
        opened = link.opened
        self._request.session = opened.session
        self.named = opened.named
        try:
            self.limits = lowest(spec.limits, limits_from(opened.limits))
            self.max_seconds = checked_timeout(opened.max_seconds)
            self.policy = within(policy, policy_from(opened.policy))
        except (TypeError, ValueError) as error:
            link.close()
            raise ServerError(f"The terms of {address.url} make no sense: {printable(str(error))}") from None
        self.backend = printable(opened.backend[:20])  # the server's own
        # Those of the server's own that none of ours takes the place of.
        self.functions = [
            printable(text) for name, text in opened.functions.items() if name not in spec.functions
        ]
        self.network = printable(opened.network[:_LONGEST_DESCRIPTION])
        self.withheld = list(filter(is_plain_path, opened.withheld))
        for limit, granted in dataclasses.asdict(self.limits).items():
            if granted < getattr(spec.limits, limit) != getattr(Limits(), limit):
                logging.getLogger("sandcell").warning("The server lowers %s to %g.", limit, granted)

    def launch(self, name: str, spec: Spec) -> tuple[Jail, GuestConfig]:
        try:
            link = self._unused.pop() if self._unused else ServerLink(self.address, self._request)
        except SessionNotFound:
            raise
        except SandboxError as error:  # the server may well have kept the session
            raise ServerUnavailable(str(error)) from None
        self._request.session = link.opened.session
        config = spec.config()
        config.workspace = printable(link.opened.workspace)
        return link, config


def fields_of(policy: Policy) -> protocol.PolicyFields:
    return protocol.PolicyFields(allow=policy.allow, also=policy.also, ask=policy.ask, writes=policy.writes)


def policy_from(fields: protocol.PolicyFields) -> Policy:
    """Builds a policy from its fields. Raises ValueError."""
    return Policy(fields.allow, fields.also, fields.ask, fields.writes)


def limits_from(fields: Mapping[str, Any]) -> Limits:
    """Builds limits from their fields. Raises TypeError or ValueError."""
    return Limits(**fields)


def lowest(limits: Limits, ceilings: Limits) -> Limits:
    return Limits(**{name: min(value, getattr(ceilings, name)) for name, value in vars(limits).items()})
