"""A model as ONNX, in a folder that runs without PyTorch. A run leaves one in the folder of its model."""

import contextlib
import hashlib

from trainer import storage
from trainer.errors import CorruptDataError
from trainer.export.footprint import Footprint
from trainer.storage.documents import Document
from trainer.tasks.decision import Decision
from trainer.workspace.model_folder import Preprocessing

FOLDER = "export"
GRAPH, DESCRIPTION, EXAMPLE = "model.onnx", "export.json", "example.py"
INPUT, OUTPUTS = "images", ["probabilities", "features"]
INT8_AGREEMENT, INT8_LOSS = 0.97, 0.01  # of the answers and of the score, for any int8 model to be kept


class Description(Document, Decision):
    """Describes an export to the program that runs it. It is written last, so it marks the export as complete.

    The temperature is already inside the graph.
    """

    FORMAT = "shardline.export"
    FORMAT_VERSION = 2  # adds the pixel mapping, costs and `scale`

    classes: list[str]
    preprocessing: Preprocessing
    unsure_below: float | None = None
    weights_sha256: str
    onnx_sha256: str
    example_sha256: str = ""  # so that an edited example.py is not overwritten
    int8: bool = False
    agreement: float
    checked_images: int
    footprint: Footprint | None = None  # as measured where it was exported


def folder_in(model: str) -> str:
    return storage.join(model, FOLDER)


def description_in(model: str) -> Description | None:
    with contextlib.suppress(CorruptDataError):  # PyTorch can still run the model
        return Description.find(storage.join(folder_in(model), DESCRIPTION))
    return None


def has_export(model: str) -> bool:
    return description_in(model) is not None


def graph_in(model: str, description: Description) -> bytes | None:
    """The exported graph of a model, or None when it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError):
        graph = storage.read_bytes(storage.join(folder_in(model), GRAPH))
        if hashlib.sha256(graph).hexdigest() == description.onnx_sha256:
            return graph
    return None
