"""The hosts of a stand-in job's CLUSTER_SPEC. As on Vertex, each is a service address that forwards one port."""

import socket
import sys
from random import SystemRandom

import psutil

from trainer.errors import PermanentError


class Services:
    """A loopback address cannot drop packets without root, so a connection that Vertex would drop fails the job."""

    def __init__(self, count: int) -> None:
        self._port = free_port()
        # Only Linux has loopback addresses to spare. Random ones keep two jobs on one machine apart.
        self._strict = sys.platform == "linux" and count > 1
        numbers = SystemRandom().sample(range(1 << 16, 255 << 16), count)
        self.hosts = [
            socket.inet_ntoa((127 << 24 | number).to_bytes(4, "big")) if self._strict else "127.0.0.1"
            for number in numbers
        ]
        self.addresses = [f"{host}:{self._port}" for host in self.hosts]

    def refuse_other_ports(self) -> None:
        for connection in psutil.net_connections("tcp") if self._strict else []:
            address, port = connection.raddr or ("", 0)
            if (host := address.removeprefix("::ffff:")) in self.hosts and port != self._port:
                raise PermanentError(
                    f"A replica connected to port {port} of {host}, a host in CLUSTER_SPEC. On Vertex AI such a "
                    "host may forward only the port listed there, and the job would hang. Use MASTER_ADDR."
                )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
