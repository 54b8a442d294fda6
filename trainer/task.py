"""`python -m trainer.task --job JSON`: what each replica of the training job runs."""

import argparse
import contextlib
import os
import sys
import tempfile
import traceback

import psutil

from trainer.errors import CorruptDataError, InputError, PermanentError
from trainer.host import collector, processes, temporary
from trainer.launch import memory_kills, replica
from trainer.launch.cluster import Cluster, PeerMissing, is_kubeflow
from trainer.launch.crash_loop import CrashLoop
from trainer.launch.supervisor import Supervisor
from trainer.watch import exit_reason
from trainer.watch.guard import guarded
from trainer.watch.watchdog import Watchdog
from trainer.workspace import model_folder
from trainer.workspace.failure import record_crash, stopping_retries
from trainer.workspace.job import Job


def run_replica(job: Job, scratch: str) -> int:
    if model_folder.is_complete(job.model):
        return 0
    with stopping_retries(job.run):
        cluster = Cluster.from_environment(os.environ)
    watchdog = Watchdog(os.path.join(scratch, "workers"), job.settings.stall_seconds)
    crash_loop = CrashLoop(job, cluster, watchdog)

    def launch() -> None:
        try:
            with stopping_retries(job.run):
                replica.run_workers(job, cluster, watchdog, scratch)
        except PermanentError:
            pass  # recorded, and the supervisor reports it
        except Exception as error:
            traceback.print_exc()
            record_crash(job.run, traceback.format_exc())
            if not watchdog.starts and not isinstance(error, PeerMissing | replica.WorkersFailed):
                crash_loop.count(exit_reason.of_error(error))
        crash_loop.review()

    with guarded(job.run, f"Replica {cluster.position}", memory_kills.remedy(is_kubeflow(os.environ))):
        return Supervisor(job, watchdog, cluster.is_primary).run(launch, crash_loop.review)


def read_job(argument: str) -> Job:
    try:
        return Job.from_bytes(argument.encode(), "--job") if argument.startswith("{") else Job.load(argument)
    except (CorruptDataError, FileNotFoundError) as error:
        raise InputError(f"--job is neither a job's JSON nor a file that holds it: {error}") from None


def _kill_children() -> None:
    """Kills every child except multiprocessing's resource tracker, which removes our semaphores and then ends."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "resource_tracker" not in " ".join(child.cmdline()):
                processes.kill_trees([child])


def main() -> None:
    collector.defer_collection()
    parser = argparse.ArgumentParser(prog="python -m trainer.task", description="Runs one replica of a job.")
    parser.add_argument("--job", required=True, help="the job as JSON, or the location of a run's job.json")
    argument = parser.parse_args().job
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    scratch = temporary.TemporaryFolder()
    # The fork server's socket goes in this folder.
    sockets = temporary.TemporaryFolder(
        parent=scratch.path if len(scratch.path) < 50 else temporary.SHORT_PARENT
    )
    tempfile.tempdir = sockets.path
    status = 1
    try:
        status = run_replica(read_job(argument), scratch.path)
    except PermanentError as error:
        print(f"Error: {error}", file=sys.stderr)
        status = error.exit_status
    except Exception:
        traceback.print_exc()
    finally:
        _kill_children()
        sockets.remove()
        scratch.remove()
        os._exit(status)  # the launcher's thread may be blocked in a rendezvous for good


if __name__ == "__main__":
    main()
