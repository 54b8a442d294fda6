"""This replica's place in the job, from Vertex's CLUSTER_SPEC."""

import json
from dataclasses import dataclass

from trainer.errors import InputError
from trainer.launch.address import PeerMissing, interface_of, own_address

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
        """The network interface that leads to the other replicas. Gloo's own guess goes by the host name."""
        try:
            return interface_of(own_address(self.hosts, patience=0))
        except PeerMissing:
            return None

    def meeting_point(self, address: str) -> str:
        """The primary goes by its own address, since a service need not lead back to the machine behind it."""
        if not self.is_primary:
            return self.addresses[0]
        port = self.addresses[0].rpartition(":")[2]
        return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
