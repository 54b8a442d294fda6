"""`make check-cluster`, as root: 4 replicas x 4 processes, each in a network namespace with a disk of its own.

CLUSTER_SPEC names services that forward port 2222 and nothing else. The primary starts late, its name resolves
later still, and then one replica's link is cut for a while. Only an emulated bucket is shared.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.faults import SETTINGS, weights_of
from pipelines.local.demo import draw_images
from tests.support import shardline
from tests.support.image_sets import prepared
from tests.support.services.storage import StorageService
from tests.support.training import job_for
from trainer.host import processes
from trainer.session.checkpoints import newest_checkpoint
from trainer.workspace.model_folder import ModelFolder

REPLICAS = 4
LATE_NAME_SECONDS = 10
TRAINING = SETTINGS | {
    "code": str(SETTINGS["code"]),
    "replicas": REPLICAS,
    "processes_per_replica": 4,
    "workers": 0,
}
TRAINING |= {"batch_size": 32, "epochs": 8}
HUB = f"shardline-{os.getpid()}"
ADDRESSES = [
    f"10.77.0.{20 - number}" for number in range(REPLICAS)
]  # descending, so the primary has no rank 0
SERVICES = [f"10.77.0.{100 + number}" for number in range(REPLICAS)]
NAMES = [f"replica-{number}" for number in range(REPLICAS)]
HUB_ADDRESS = "10.77.0.1"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def network():
    """All inside namespaces of our own, the bridge too, so nothing reaches the machine's real network."""
    hosts = [f"{HUB}-{number}" for number in range(REPLICAS)]
    with contextlib.ExitStack() as cleanup:
        for name in (HUB, *hosts):
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {HUB} link add hub up type bridge")
        ip(f"-n {HUB} address add {HUB_ADDRESS}/24 dev hub")
        for number, host in enumerate(hosts):
            ip(f"-n {HUB} link add port{number} up master hub type veth peer eth0 netns {host}")
            ip(f"-n {host} address add {ADDRESSES[number]}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
            ip(f"-n {HUB} address add {SERVICES[number]}/24 dev hub")
        yield


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "hung"
        time.sleep(0.2)


def check(hub, late, cut):
    with (
        tempfile.TemporaryDirectory() as folder,
        StorageService() as service,
        contextlib.ExitStack() as cleanup,
    ):
        os.environ["STORAGE_EMULATOR_HOST"] = service.url
        port = service.url.rpartition(":")[2]

        def forward(source, target, port):
            relay = psutil.Popen(
                ["socat", f"TCP-LISTEN:{port},bind={source},fork,backlog=64", f"TCP:{target}:{port}"]
            )
            cleanup.callback(processes.kill_trees, [relay])

        def resolve(number):
            with hosts.open("a") as file:
                print(SERVICES[number], NAMES[number], file=file)

        (hosts := Path(folder, "hosts")).write_text("127.0.0.1 localhost\n")
        (lookups := Path(folder, "nsswitch.conf")).write_text("hosts: files\n")
        forward(HUB_ADDRESS, "127.0.0.1", port)
        for service_address, address in zip(SERVICES, ADDRESSES, strict=True):
            forward(service_address, address, 2222)
        bucket = service.create_bucket()
        draw_images(f"{folder}/images", per_class=60)
        dataset = prepared(f"{folder}/images", f"{bucket}/data").dataset
        job = job_for(dataset, f"{bucket}/out", **TRAINING, stall_seconds=30)
        cluster = {
            "workerpool0": [f"{NAMES[0]}:2222"],
            "workerpool1": [f"{name}:2222" for name in NAMES[1:]],
        }

        def start(number):
            task = {"type": f"workerpool{min(number, 1)}", "index": max(0, number - 1)}
            environment = os.environ | {
                "CLUSTER_SPEC": json.dumps({"cluster": cluster, "task": task}),
                "STORAGE_EMULATOR_HOST": f"http://{HUB_ADDRESS}:{port}",
                "SHARDLINE_REPLICAS_HERE": str(REPLICAS),
            }
            mounts = (  # `ip` unshares them
                f"mount --bind {hosts} /etc/hosts && mount --bind {lookups} /etc/nsswitch.conf "
                '&& mount -t tmpfs disk "$TMPDIR" && exec "$@"'
            )
            command = [
                "ip",
                "netns",
                "exec",
                f"{hub}-{number}",
                *["sh", "-c", mounts, "-"],
                sys.executable,
                "-m",
                "trainer.task",
                *job.arguments(),
            ]
            replica = psutil.Popen(command, env=environment | {"TMPDIR": str(disk)})
            cleanup.callback(processes.kill_trees, [replica])
            return replica

        (disk := Path(folder, "disk")).mkdir()
        replicas = [start(number) for number in range(1, REPLICAS)]
        for number in range(1, REPLICAS):
            resolve(number)
        time.sleep(late)
        replicas.append(start(0))
        time.sleep(LATE_NAME_SECONDS)
        resolve(0)
        wait_until(lambda: newest_checkpoint(job.checkpoints))
        ip("link set port2 nomaster")
        time.sleep(cut)
        ip("link set port2 master hub")
        wait_until(lambda: all(replica.poll() is not None for replica in replicas))
        assert [replica.returncode for replica in replicas] == [0] * REPLICAS
        summary = ModelFolder.open(job.model).completion.training
        unbroken = shardline("train", dataset.location, "--out", f"{folder}/unbroken", **TRAINING)
        assert summary.world_size == unbroken["world_size"] == 16
        assert weights_of(job.model) == weights_of(unbroken["model"])
        print(
            f"16 ranks behind services, primary {late} s late, a replica cut off for {cut} s, "
            f"{summary.restarts} restarts: same weights."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--late", type=int, default=20)
    parser.add_argument("--cut", type=int, default=45)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        check(options.inside, options.late, options.cut)
        return
    with network():
        command = [sys.executable, "-m", "tests.slow.cluster", *sys.argv[1:], "--inside", HUB]
        sys.exit(subprocess.run(["ip", "netns", "exec", HUB, *command]).returncode)


if __name__ == "__main__":
    main()
