"""The one JSON that the trainer takes."""

import json
from typing import Any, Literal

from trainer.settings import Settings
from trainer.storage.documents import Document
from trainer.workspace import Workspace
from trainer.workspace.lineup import Candidate

Accelerator = Literal["cpu", "gpu", "tpu"]
# Set in a job that has a Vertex AI TensorBoard, to the folder that Vertex streams from.
STREAMED_LOGS_VARIABLE = "SHARDLINE_STREAMED_LOGS"


class Job(Document):
    FORMAT = "shardline.job"
    FORMAT_VERSION = 2  # adds model=auto, and its settings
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
    licence: str = ""  # of the starting weights
    lineup: list[Candidate] = []  # of model=auto
    from_linear_head: bool = False  # the weights come with a fitted head, so they need only a gentle push

    @classmethod
    def migrated(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        if version < 2:
            fields["settings"].setdefault("fit", "crop")  # the only way that it had
        return fields

    @property
    def checkpoints(self) -> str:
        return Workspace(self.output).checkpoints(self.key)

    @property
    def logs(self) -> str:
        return Workspace(self.output).logs(self.key)

    @property
    def model(self) -> str:
        return Workspace(self.output).model(self.key)

    def arguments(self) -> list[str]:
        """For `python -m trainer.task`. Vertex expands $(NAME) and {{$...}}, so no $ is left in it."""
        return [
            "--job",
            json.dumps(json.loads(self.to_bytes()), separators=(",", ":")).replace("$", "\\u0024"),
        ]
