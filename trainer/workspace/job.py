"""The job: the one JSON document that tells the trainer what to train."""

import json
from typing import Any, Literal

from trainer import migrations, storage
from trainer.settings import Settings
from trainer.storage.documents import Document
from trainer.tasks.costs import CostTable
from trainer.workspace import Workspace
from trainer.workspace.candidates import Candidate, Part
from trainer.workspace.model_folder import WEIGHTS

Accelerator = Literal["cpu", "gpu", "tpu"]
# Set in a job that has a Vertex AI TensorBoard, to the folder that Vertex streams from.
STREAMED_LOGS_VARIABLE = "SHARDLINE_STREAMED_LOGS"


class Job(Document):
    FORMAT = "shardline.job"
    FORMAT_VERSION = 3  # 2 adds model=auto; 3 adds `backbone`, and auto for the settings of augmentation
    HEADER_OPTIONAL = True

    settings: Settings
    data: str  # a prepared dataset; for an entry point, whatever the user named
    data_fingerprint: str = ""  # for an entry point: of the files that the run began with
    output: str  # the workspace
    run: str  # the run's folder, for failure.json and the hours used
    key: str  # what is being trained: the same key resumes, another starts anew
    accelerator: Accelerator = "cpu"
    weights: str = ""  # a safetensors file to start from
    champion: str = ""  # a model folder to start from
    code: str = ""  # a zip of the user's package
    unlabelled: str = ""  # prepared images without labels, for a student to learn from
    costs: str = ""  # a stored CostTable
    licence: str = ""  # of the starting weights
    lineup: list[Candidate] = []  # the candidates of a model search
    backbone: Candidate | None = None  # embeds the images of a named model
    from_linear_head: bool = False  # the weights have a fitted head, so they need only light fine-tuning
    # A search sets these for the job of a candidate.
    parts: list[Part] = []
    teacher: str = ""  # the model folder of the best candidate so far
    to_reach: float = 0.0  # the validation score without which it is of no use

    @classmethod
    def migrated(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return migrations.job(fields, version)

    @property
    def checkpoints(self) -> str:
        return Workspace(self.output).checkpoints(self.key)

    @property
    def logs(self) -> str:
        return Workspace(self.output).logs(self.key)

    @property
    def model(self) -> str:
        return Workspace(self.output).model(self.key)

    @property
    def cost_table(self) -> CostTable | None:
        return CostTable.at(self.costs)

    def candidate(self, key: str) -> Candidate:
        return next(candidate for candidate in self.lineup if candidate.key == key)

    def job_of(self, candidate: Candidate) -> "Job":
        """An ordinary job for one candidate, whose workspace is this job's checkpoints folder."""
        weights = storage.join(Workspace(self.output).inputs, candidate.weights)
        if candidate.kind == "backbone":
            weights = storage.join(Workspace(self.checkpoints).model("linear"), WEIGHTS)
        return self.model_copy(
            update={
                "settings": candidate.settings_within(self.settings),
                "output": self.checkpoints,
                "key": candidate.key,
                "weights": weights,
                "parts": candidate.parts,
                "licence": candidate.licence,
                "from_linear_head": candidate.kind == "backbone",
                "champion": "",
                "lineup": [],
                "backbone": None,
            }
        )

    def arguments(self) -> list[str]:
        """Returns the arguments of `python -m trainer.task`.

        Each $ is escaped, as Vertex expands $(NAME) and {{$...}}.
        """
        return [
            "--job",
            json.dumps(json.loads(self.to_bytes()), separators=(",", ":")).replace("$", "\\u0024"),
        ]
