"""What a run that succeeded has left in its folder."""

from typing import Any

from components.records.deployed import DEPLOYED, Deployed
from components.records.run_plan import RunPlan
from components.records.run_record import RunRecord
from components.run.prepare import draft_job
from trainer import storage
from trainer.errors import InputError
from trainer.trainers.trainer import trainer_for
from trainer.workspace import JOB, RECORD, model_folder


def run_result(run: str) -> dict[str, Any]:
    plan = RunPlan.of_run(run)
    if trainer_for(plan.settings).is_judged:
        if record := RunRecord.find(plan.file(RECORD)):
            deployed = Deployed.find(plan.file(DEPLOYED))
            return record.result() | ({"deployed": deployed.model_dump()} if deployed else {})
        raise InputError(
            f"The run {plan.run_id} has no result, because its pipeline ended without the register step. To "
            "stop a model, give that step an objection."
        )
    folder = model_folder.ModelFolder.open(draft_job(plan, plan.data).model)
    outcome = "trained" if storage.exists(plan.file(JOB)) else "unchanged"
    return {"outcome": outcome, "model": folder.location, "training": folder.completion.training.model_dump()}
