"""Prepares one machine, then runs its workers under torch's elastic launcher."""

import importlib
import multiprocessing.forkserver
import os
import shutil
import signal
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from trainer.data import decoded_cache
from trainer.data.dataset import TRAINING_SPLITS, Dataset, local_copies
from trainer.data.unlabelled import with_unlabelled
from trainer.errors import InputError
from trainer.host import machine, processes, progress
from trainer.host.machine import Scratch
from trainer.launch import rdma
from trainer.launch.cluster import Cluster, PeerMissing, interface_of, is_kubeflow, own_address
from trainer.trainers.trainer import trainer_for
from trainer.watch.watchdog import Watchdog
from trainer.workspace.job import Job

MAX_RESTARTS = 5
SMALL_SHM_BYTES = 1 << 30


class WorkersFailed(Exception):
    """The workers have used up their restarts. Each has already reported its own exit reason."""


def run_workers(job: Job, cluster: Cluster, watchdog: Watchdog, downloads: str) -> None:
    if job.accelerator == "tpu":
        _run_on_tpu(job, watchdog, _prepare_data(job, downloads))
        return
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # a shared store makes restarts unreliable
    if job.accelerator == "gpu" and len(cluster.addresses) > 1:
        rdma.apply_nccl_settings()
    avoid_small_shm(shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else SMALL_SHM_BYTES)
    # The download goes on while this process and the fork server import torch.
    data = ThreadPoolExecutor(1).submit(_prepare_data, job, downloads)
    address = own_address(cluster.hosts, job.settings.join_seconds)
    use_interface_of(address, alone=len(cluster.addresses) == 1)
    _start_fork_server(job)
    importlib.import_module("trainer.launch.rank")
    scratch = data.result()
    watchdog.expects_workers = True
    _run_elastic(job, cluster, watchdog, address, scratch)


def use_interface_of(address: str, alone: bool) -> None:
    interface = interface_of(address)
    sys.stdout.write(f"This replica is at {address}, on {interface}\n")
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if not alone:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without =, it is a prefix


def avoid_small_shm(size: int) -> None:
    print(
        f"{machine.cpu_count()} CPUs, {machine.available_memory() >> 20:,} MiB of memory, {size >> 20:,} MiB of /dev/shm"
    )
    if size < SMALL_SHM_BYTES:
        os.environ.setdefault("NCCL_SHM_DISABLE", "1")
        progress.warn(
            f"/dev/shm has only {size >> 20} MiB, so GPUs without a direct link will talk more slowly."
        )


def _prepare_data(job: Job, downloads: str) -> Scratch:
    """Downloads the shards, unless they are to be streamed, and allocates the cache of decoded images.

    It runs before the rendezvous, which has a long timeout, so that a slow download does not look like a stall.
    """
    if not trainer_for(job.settings).uses_dataset:
        return Scratch(downloads)
    dataset = Dataset.open(job.data, downloads, job.settings.disk_cache_gb)
    scratch = Scratch(downloads, disk_cache_gb=dataset.cache_bytes / 1e9)
    whole = with_unlabelled(dataset, job.unlabelled)
    fetched = dataset if whole.is_streamed else whole
    shards = [shard for split in TRAINING_SPLITS for shard in fetched.shard_locations(split)]
    with local_copies([] if fetched.is_streamed else shards, folder=downloads):
        pass
    needed = sum(decoded_cache.needed_bytes(dataset.index(split)) for split in TRAINING_SPLITS)
    affordable = decoded_cache.affordable_bytes() // machine.replicas_here()
    wanted = job.settings.cache
    if wanted == "auto":
        wanted = needed <= affordable and job.settings.epochs > 1
    if wanted and os.path.isdir("/proc/self/fd"):
        if job.unlabelled:  # they get the memory that the labelled images leave
            needed += decoded_cache.needed_bytes(Dataset.open(job.unlabelled).index("train"))
        descriptor = decoded_cache.shared_memory(min(needed, affordable))
        # One write, because another thread is printing too.
        sys.stdout.write(
            f"Caching {min(needed, affordable) >> 20:,} of {needed >> 20:,} MiB of decoded images\n"
        )
        return scratch._replace(cache=f"/proc/{os.getpid()}/fd/{descriptor}")
    return scratch


def _start_fork_server(job: Job) -> None:
    """Workers fork from a server that has imported torch, so restarts are instant and ranks share its pages."""
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    # Otherwise a library that asks for a GPU as it is imported starts the driver, which no fork can then use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    loop = trainer_for(job.settings).module
    multiprocessing.set_forkserver_preload(["trainer.host.collector_preload", "trainer.launch.rank", loop])
    multiprocessing.forkserver.ensure_running()


def _run_elastic(job: Job, cluster: Cluster, watchdog: Watchdog, address: str, scratch: Scratch) -> None:
    import torch
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, api
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousTimeoutError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from trainer.launch import rank

    # The supervisor handles signals. In torch 2.4 the agent would install handlers, which fails in this thread.
    vars(api)["signal"] = types.SimpleNamespace(**vars(signal) | {"signal": lambda number, handler: None})
    api.logger.addFilter(lambda record: "signal handlers" not in record.getMessage())
    patience = int(job.settings.join_seconds)
    config = LaunchConfig(
        min_nodes=len(cluster.addresses),
        max_nodes=len(cluster.addresses),
        nproc_per_node=_process_count(job, torch.cuda.device_count()),
        run_id=job.key,
        rdzv_backend="c10d",
        rdzv_endpoint=cluster.rendezvous_endpoint(address),
        rdzv_configs={"is_host": cluster.is_primary, "join_timeout": patience, "read_timeout": patience},
        local_addr=address,  # ranks follow the order of these addresses, so rank 0 need not be on the primary
        max_restarts=MAX_RESTARTS,
        monitor_interval=0.1,
        start_method="forkserver",
        logs_specs=DefaultLogsSpecs(log_dir=f"{watchdog.folder}-logs"),
    )
    lost_at, starts = time.monotonic(), 0
    while True:
        try:
            elastic_launch(config, rank.main)(job, watchdog.folder, scratch)
            return
        except ChildFailedError as error:
            raise WorkersFailed(str(error)) from None
        except (RendezvousConnectionError, torch.distributed.DistError) as error:
            if cluster.is_primary and not watchdog.starts and isinstance(error, RendezvousConnectionError):
                raise  # it could not open its own port
            # Vertex takes a non-zero exit for the end of the job, yet it may be about to bring the primary back.
            if watchdog.starts > starts:
                lost_at, starts = time.monotonic(), watchdog.starts
            if cluster.is_primary or time.monotonic() - lost_at > patience:
                raise PeerMissing(f"The replicas lost each other: {error}") from error
            print("Lost the primary replica; waiting for it.")
            processes.kill_trees(watchdog.workers())
            time.sleep(1)
        except RendezvousTimeoutError as error:
            raise PeerMissing(f"Not all replicas joined within join_seconds={patience}.") from error


def _process_count(job: Job, gpus: int) -> int:
    wanted = job.settings.processes_per_replica
    if job.accelerator == "cpu":
        return 1 if wanted == "auto" else wanted
    if not gpus:
        runtime = (
            " Where NVIDIA's runtime is not the nodes' default, as on k3s, set runtime_class = \"nvidia\" "
            "under [kubeflow] and publish."
            if is_kubeflow(os.environ)
            else ""
        )
        raise InputError(
            f"This job needs GPUs, but PyTorch sees none.{runtime} Check that the "
            "training image has a CUDA build of PyTorch and /usr/local/nvidia/lib64 on LD_LIBRARY_PATH."
        )
    if wanted != "auto" and wanted > gpus:
        raise InputError(
            f"processes_per_replica={wanted}, but a replica has {gpus} GPUs. Lower it, or use auto."
        )
    return gpus if wanted == "auto" else wanted


def _run_on_tpu(job: Job, watchdog: Watchdog, scratch: Scratch) -> None:
    """Lets XLA start a process for each chip. Nothing restarts them here, so recovery is left to the task's retries."""
    os.environ.setdefault("PJRT_DEVICE", "TPU")
    try:
        import torch_xla
    except ImportError:
        raise InputError(
            f"hardware={job.settings.hardware} needs PyTorch/XLA. Use the Dockerfile's tpu image, or install torch_xla."
        ) from None

    from trainer.launch import rank

    try:
        torch_xla.launch(rank.main_on_chip, args=(job, watchdog.folder, scratch))
    except BrokenProcessPool as error:
        raise WorkersFailed(str(error)) from error
