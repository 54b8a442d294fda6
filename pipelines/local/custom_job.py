"""A stand-in for a Vertex CustomJob: one process for each replica, with Vertex's environment and host names."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from random import SystemRandom
from typing import Any

import psutil

from trainer.errors import PermanentError
from trainer.host import machine, processes, progress
from trainer.host.temporary import TemporaryFolder


class Services:
    """Watches the replicas' connections. One that Vertex would drop fails the job, since loopback cannot drop it."""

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


JOB_RETRIES = 3
REPLICA_RESTARTS = 5
# Aborts and segmentation faults, as an exit status or as a signal.
RETRIED_STATUSES = {6, 134, 11, 139, -signal.SIGABRT, -signal.SIGSEGV}
GRACE_SECONDS = 30
PORT_CHECK_SECONDS = 2.0


def parse_payload(payload: str) -> dict[str, Any]:
    """Parses a CustomTrainingJobOp payload, and refuses what Google's launcher or the API's own type would."""
    from google.cloud.aiplatform_v1.types import CreateCustomJobRequest, CustomJob
    from google_cloud_pipeline_components.container.v1.gcp_launcher.utils import json_util

    # KFP carries every number as a double; Vertex hands whole ones on as integers.
    fields = json.loads(
        payload, parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text)
    )
    request = CreateCustomJobRequest(custom_job=json_util.recursive_remove_empty(fields))
    return CustomJob.to_dict(request.custom_job, always_print_fields_with_no_presence=False)


def run_job(custom_job: dict[str, Any]) -> bool:
    """Whether the job succeeded. Replicas write to this process's standard output and error."""
    spec = custom_job["job_spec"]
    deadline = time.monotonic() + float(spec["scheduling"]["timeout"].removesuffix("s"))
    for _ in range(1 + JOB_RETRIES):
        services = Services(sum(int(pool["replica_count"]) for pool in spec["worker_pool_specs"]))
        together = spec["scheduling"].get("restart_job_on_worker_restart", False)
        try:
            with _replicas(spec, services) as replicas:
                succeeded = _watch(replicas, services, together, deadline)
        except PermanentError as error:
            progress.warn(str(error))
            return False
        if succeeded is not None:
            return succeeded
        progress.say("Starting the job again")
    return False


def program_of(pool: dict[str, Any]) -> dict[str, Any]:
    return pool.get("container_spec") or pool["python_package_spec"]


class Replica:
    def __init__(self, name: str, command: list[str], environment: dict[str, str]) -> None:
        self.name, self._command, self._environment = name, command, environment
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, env=self._environment, stdin=subprocess.DEVNULL)

    def kill(self) -> None:
        if self.process.poll() is None:
            processes.kill_trees([psutil.Process(self.process.pid)])
        self.process.wait()


def _watch(
    replicas: list[Replica], services: Services, restart_together: bool, deadline: float
) -> bool | None:
    """Waits for the replicas. Returns whether they succeeded, or None if the whole job should start again."""
    restarts: Counter[str] = Counter()
    next_check = 0.0
    while time.monotonic() < deadline and not processes.owner_has_gone():
        time.sleep(0.1)
        succeeded = replicas[0].process.poll() == 0
        if succeeded or time.monotonic() > next_check:
            services.refuse_other_ports()
            next_check = time.monotonic() + PORT_CHECK_SECONDS
        if succeeded:
            return True
        for replica in replicas:
            status = replica.process.poll()
            if status in RETRIED_STATUSES:
                return None
            if status and status > 0:  # Vertex retries no failure of the user's own code
                return False
            if status:  # ended from outside, which stands for a lost machine
                restarts[replica.name] += 1
                if restarts[replica.name] > REPLICA_RESTARTS:
                    return None
                progress.warn(f"Lost replica {replica.name}; restarting.")
                restarting = replicas if restart_together else [replica]
                for other in restarting:
                    other.kill()
                for other in reversed(restarting):
                    other.start()
    return False


@contextlib.contextmanager
def _replicas(spec: dict[str, Any], services: Services) -> Iterator[list[Replica]]:
    pools = {f"workerpool{number}": pool for number, pool in enumerate(spec["worker_pool_specs"])}
    addresses = iter(services.addresses)
    cluster = {
        name: [next(addresses) for _ in range(int(pool["replica_count"]))] for name, pool in pools.items()
    }
    tasks = [{"type": name, "index": index} for name in pools for index in range(len(cluster[name]))]
    replicas: list[Replica] = []
    with TemporaryFolder() as disks:
        try:
            # The primary last: on one machine that puts rank 0 on another replica, as may happen on Vertex.
            for position, task in reversed(list(enumerate(tasks))):
                pool = pools[str(task["type"])]
                program = program_of(pool)
                module = program.get("python_module") or program["command"][-1]
                environment = {variable["name"]: variable["value"] for variable in program.get("env", [])}
                environment |= os.environ
                environment |= _output_variables(spec) | _gpu_share(pool, position, len(tasks))
                os.mkdir(disk := os.path.join(disks, str(position)))
                environment |= {
                    "CLUSTER_SPEC": json.dumps({"cluster": cluster, "task": task, "environment": "cloud"}),
                    "WORLD_SIZE": str(len(tasks)),  # machines, as on Vertex, and not processes
                    "RANK": str(position),
                    "TMPDIR": disk,
                    machine.REPLICAS_VARIABLE: str(len(tasks)),
                }
                command = [sys.executable, "-m", module, *program["args"]]
                replicas.insert(0, Replica(f"{task['type']}-{task['index']}", command, environment))
            yield replicas
            _stop(replicas)
        finally:
            for replica in replicas:
                replica.kill()


def _stop(replicas: list[Replica]) -> None:
    for replica in replicas:
        replica.process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for replica in replicas:
        with contextlib.suppress(subprocess.TimeoutExpired):
            replica.process.wait(max(0, deadline - time.monotonic()))


def _output_variables(spec: dict[str, Any]) -> dict[str, str]:
    base = spec.get("base_output_directory", {}).get("output_uri_prefix")
    folders = {
        "AIP_MODEL_DIR": "model",
        "AIP_CHECKPOINT_DIR": "checkpoints",
        "AIP_TENSORBOARD_LOG_DIR": "logs",
    }
    return {variable: f"{base}/{folder}/" for variable, folder in folders.items()} if base else {}


def _gpu_share(pool: dict[str, Any], position: int, replicas: int) -> dict[str, str]:
    """The variables that give a replica its share of this machine's GPUs. NCCL refuses two ranks on one."""
    if not pool["machine_spec"].get("accelerator_count") or replicas == 1:
        return {}
    gpus = machine.visible_gpus()
    each = len(gpus) // replicas
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[position * each : (position + 1) * each])}
