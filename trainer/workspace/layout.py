"""Where everything about one model is kept: <root>/<model_name>/."""

from dataclasses import dataclass

from trainer import storage
from trainer.storage.documents import Document

# In a run's folder, in the order in which they are written.
PLAN = "plan.json"
LISTING_PARTS = "listing.parts"  # a folder, for a listing that is too large for one file
LISTING = "listing"
UNLABELLED_LISTING = "unlabelled-listing"
CORRECTIONS = "corrections.json"
UNITS = "units"  # the workers' work units, until the dataset is prepared
PREPARATION = "preparation.json"
JOB = "job.json"
REPORT = "report.html"
FINDINGS = "audit.json"
REVIEW = "review.html"
PREDICTIONS = "predictions.csv"
EVALUATION = "evaluation.json"
RECORD = "record.json"
LOG = "log.txt"
# In the workspace itself.
LAST_FINISHED = "last_finished.json"
# Beside the workspaces: data frames that hold images.
FRAMES = "_frames"


@dataclass(frozen=True)
class Workspace:
    location: str

    @classmethod
    def of(cls, root: str, model_name: str) -> "Workspace":
        return cls(storage.join(storage.absolute(root), model_name))

    @property
    def datasets(self) -> str:
        return storage.join(self.location, "datasets")

    @property
    def embeddings(self) -> str:
        return storage.join(self.datasets, "embeddings")

    @property
    def audit(self) -> str:
        """The folder of what `shardline audit` last found. A run's findings are in the run's own folder."""
        return storage.join(self.location, "audit")

    @property
    def inputs(self) -> str:
        """The folder of starting weights and users' code, which are named by their content."""
        return storage.join(self.location, "inputs")

    @property
    def new_labels(self) -> str:
        """The folder of the answers that the setting `new_labels` gave, and of their images."""
        return storage.join(self.location, "new-labels")

    def run(self, run_id: str) -> str:
        return storage.join(self.location, "runs", run_id)

    def checkpoints(self, training_key: str) -> str:
        return storage.join(self.location, "checkpoints", training_key)

    def logs(self, training_key: str) -> str:
        return storage.join(self.location, "logs", training_key)

    def model(self, training_key: str) -> str:
        return storage.join(self.location, "models", training_key)


class LastFinished(Document):
    """last_finished.json, which names the last run whose model was judged."""

    FORMAT = "shardline.last_finished"

    run_id: str
    finished: str
