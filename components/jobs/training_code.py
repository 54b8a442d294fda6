"""Names the code that shapes a model, so that an upgrade which leaves it alone retrains nothing."""

import ast
import functools
import importlib.metadata
from pathlib import Path

import trainer
from components.deployment import Deployment
from trainer.settings import digest

# Under trainer/. The rest starts, watches, stores or serves a training, and cannot change its weights.
SHAPING = (
    "auto/choice.py",
    "auto/contest.py",
    "auto/frozen.py",
    "auto/linear.py",
    "data/order.py",
    "data/decoding/standard.py",
    "data/decoding/transforms.py",
    "networks/layers.py",
    "networks/models.py",
    "networks/weights.py",
    "session/__init__.py",
    "session/devices.py",
    "session/gradients.py",
    "training/learner/batch_norm.py",
    "training/history.py",
    "training/learner/__init__.py",
    "training/loop.py",
    "training/objectives/__init__.py",
    "training/objectives/multi.py",
    "training/objectives/single.py",
    "training/recipe.py",
)
LIBRARIES = ("torch", "timm")


def training_code(deployment: Deployment | None = None) -> str:
    """With a package, the trainer is that package's, and torch the pre-built container's."""
    if deployment and deployment.package_uri:
        return digest(deployment.package_code or deployment.package_uri, deployment.prebuilt_image)
    # The CPU and CUDA builds of one release differ only after the plus.
    return digest(own_code(), [importlib.metadata.version(name).partition("+")[0] for name in LIBRARIES])


@functools.cache
def own_code() -> str:
    return digest(sorted(statements(Path(trainer.__path__[0], name).read_bytes()) for name in SHAPING))


def statements(source: bytes) -> str:
    """What a module does: the same whatever its comments, docstrings, layout and imports, and in any Python."""
    return digest(_essence(ast.parse(source)))


def _essence(node: object) -> object:
    if isinstance(node, list):
        return [_essence(item) for item in node if not _is_beside_the_point(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    # Newer Pythons add fields, which stay empty in code that the older ones can run.
    fields = {name: _essence(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return [type(node).__name__, fields]


def _is_beside_the_point(node: object) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Import | ast.ImportFrom)
