"""What a sandbox may reach: nothing, the hosts of a gateway in this process, or what a server grants."""

from typing import TYPE_CHECKING

from .host.connection import Connection

if TYPE_CHECKING:
    from .host.remote import Remote
    from .network.gateway import Gateway

NO_NETWORK = "There is no network."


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
        return self.describe() == NO_NETWORK

    def describe(self) -> str:
        """Says what may be reached, in words for a model."""
        if self._server:
            return self._server.network or NO_NETWORK
        return self.gateway.describe() if self.gateway and self.gateway.entries else NO_NETWORK
