"""What a sandbox may reach: nothing, the hosts of a gateway in this process, or what a server grants."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from .host.connection import Connection

if TYPE_CHECKING:
    from .host.remote import Remote
    from .network.gateway import Gateway
    from .network.secrets import Secret

NO_NETWORK = "There is no network."


def network_in_words(hosts: Sequence[str], secrets: "Mapping[str, Secret]") -> str:
    """Says what may be reached, for a model."""
    if not hosts:
        return NO_NETWORK
    sentences = [f"The network reaches only these hosts: {', '.join(dict.fromkeys(hosts))}."]
    sentences += [
        f"The environment variable {name} stands for a secret: put it in a header or the URL of an HTTP "
        f"request to {', '.join(secret.hosts)}, and the real value is sent."
        for name, secret in secrets.items()
    ]
    return " ".join(sentences)


class NetworkAccess:
    """The core's part for the network. It has the gateway, if there is one, serve each of the guests."""

    def __init__(self, connection: Connection, server: "Remote | None", gateway: "Gateway | None") -> None:
        self.gateway = gateway
        self._server = server
        if gateway:
            backend = connection.backend
            gateway.serve(connection.channel, backend)
            connection.on_start.append(lambda channel: gateway.serve(channel, backend))
            connection.after_call.append(gateway.end_call)

    @property
    def is_shut(self) -> bool:
        """Whether no host may be reached."""
        if self._server:
            return not self._server.network
        return not (self.gateway and self.gateway.entries)

    @property
    def is_in_use(self) -> bool:
        """Whether a connection is open through the gateway in this process."""
        return bool(self.gateway and self.gateway.has_connections)

    def describe(self) -> str:
        """Says what may be reached, in words for a model."""
        if self._server:
            return self._server.network or NO_NETWORK
        if not self.gateway:
            return NO_NETWORK
        return network_in_words([str(entry) for entry in self.gateway.entries], self.gateway.usable_secrets())
