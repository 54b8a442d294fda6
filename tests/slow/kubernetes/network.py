"""A network that reaches nothing outside the check. Each pod has an address of its own on a bridge."""

import itertools
import subprocess

GATEWAY = "10.244.0.1"
# Give it the command that is to run inside.
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
_numbers = itertools.count(2)


def _run(*lines):
    for line in lines:
        subprocess.run(line.split(), check=True)


def set_up():
    _run("mount -t tmpfs none /run", "ip link set lo up", "ip link add pods type bridge")
    _run(f"ip address add {GATEWAY}/24 dev pods", "ip link set pods up")


def new_pod():
    """Its address, and the words that put a command there."""
    number = next(_numbers)
    name, address = f"pod{number}", f"10.244.0.{number}"
    _run(f"ip netns add {name}", f"ip link add {name} type veth peer name eth0 netns {name}")
    _run(f"ip link set {name} master pods up", f"ip -n {name} address add {address}/24 dev eth0")
    _run(f"ip -n {name} link set eth0 up", f"ip -n {name} link set lo up")
    return address, ["nsenter", f"--net=/run/netns/{name}"]
