"""This replica's place in the job, from Vertex's CLUSTER_SPEC."""

import json
import socket
from dataclasses import dataclass

import psutil

from trainer.errors import InputError

# Pools 2 and 3 hold servers and evaluators, which do not train. One-machine jobs may use TensorFlow's names.
TRAINING_POOLS = ("workerpool0", "chief", "master", "workerpool1", "worker")


@dataclass(frozen=True)
class Cluster:
    addresses: list[str]  # host:port, the primary first
    position: int

    @classmethod
    def from_spec(cls, text: str | None) -> "Cluster":
        try:
            spec = json.loads(text or "{}")
            pools = spec.get("cluster", {})
            replicas = [(pool, index) for pool in TRAINING_POOLS for index in range(len(pools.get(pool, [])))]
            if len(replicas) <= 1:
                return cls(["127.0.0.1:0"], 0)
            position = replicas.index((spec["task"]["type"], int(spec["task"].get("index", 0))))
            return cls([pools[pool][index] for pool, index in replicas], position)
        except (ValueError, KeyError, AttributeError, TypeError):
            raise InputError(
                f"CLUSTER_SPEC does not place this replica in workerpool0 or workerpool1: {text}"
            ) from None

    @property
    def is_primary(self) -> bool:
        return self.position == 0

    @property
    def hosts(self) -> list[str]:
        return [address.rpartition(":")[0] for address in self.addresses]

    @property
    def host(self) -> str:
        return self.hosts[self.position]

    def interface(self) -> str | None:
        """The network interface that has this replica's address. Gloo's own guess goes by the host name."""
        try:
            own = socket.gethostbyname(self.host)
        except OSError:
            return None
        interfaces = psutil.net_if_addrs().items()
        return next((name for name, found in interfaces if any(item.address == own for item in found)), None)
