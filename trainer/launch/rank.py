"""One training process: joins the group, runs the loop, and sorts its faults into permanent and worth a retry."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable

from trainer.errors import OutOfMemoryError, PermanentError
from trainer.host import collector, gpu_faults
from trainer.host.machine import Scratch
from trainer.launch.supervisor import TERMINATED
from trainer.session import Session, Terminated
from trainer.session.checkpoints import newest_checkpoint
from trainer.session.ranks import is_lost_peer
from trainer.trainers.trainer import trainer_for
from trainer.watch import exit_reason
from trainer.watch.watchdog import Heartbeat, Stage
from trainer.workspace.failure import record_crash, stopping_retries
from trainer.workspace.job import Job


def train(
    job: Job,
    heartbeat: Callable[[], bool | None] = lambda: None,
    on_stage: Callable[[Stage], None] = lambda stage: None,
    scratch: Scratch | None = None,
) -> None:
    """Trains in this process. It is the only rank, unless a launcher has set RANK and the related variables."""
    with stopping_retries(job.run):
        try:
            trainer = trainer_for(job.settings)
            with Session(job, heartbeat, on_stage, scratch, trainer.is_users_loop) as session:
                trainer.train(session)
        except (RuntimeError, MemoryError) as error:
            if gpu_faults.is_out_of_memory(error):
                raise OutOfMemoryError(
                    f"Out of memory: {str(error).partition('. GPU')[0].rstrip('.')}. Lower device_batch_size or "
                    f"image_size, or use larger hardware. {_last_checkpoint(job)}"
                ) from None
            if permanent := gpu_faults.as_permanent(error):
                raise permanent from None
            raise
        except PermanentError as error:
            longer = type(error)(f"{error} {_last_checkpoint(job)}".rstrip())
            longer.remedies = error.remedies
            raise longer from None


def main(job: Job, heartbeats: str, scratch: Scratch) -> None:
    collector.settle()
    tempfile.tempdir = scratch.downloads  # the launcher removes it, so a killed rank leaves nothing behind
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    heartbeat = Heartbeat(heartbeats)
    try:
        train(job, heartbeat, heartbeat.reach, scratch)
        return
    except Terminated:
        status = TERMINATED
    except PermanentError as error:
        status = error.exit_status
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        heartbeat.end(exit_reason.of_error(error))
        if not is_lost_peer(error):
            record_crash(job.run, traceback.format_exc())
        status = 1
    sys.stdout.flush()
    os._exit(status)  # tearing down a broken process group can hang


def main_on_chip(index: int, job: Job, heartbeats: str, scratch: Scratch) -> None:
    main(job, heartbeats, scratch)


def _last_checkpoint(job: Job) -> str:
    with contextlib.suppress(OSError, PermanentError):
        if newest := newest_checkpoint(job.checkpoints):
            return f"The last checkpoint is {newest}."
    return ""


def _end_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)
