import contextlib
import gc
import os
import signal
import tempfile

import pytest
from hypothesis import settings

from tests.support import aws, warm
from tests.support.warm import shortcuts

# No cloud client in a test, or in a process that a test starts, may find real credentials.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["CLOUDSDK_CONFIG"] = os.path.join(os.devnull, "gcloud")
os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
aws.isolate(os.environ)
# Nor may a test reach a model hub, or weights that were fetched from one.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.path.join(tempfile.gettempdir(), "shardline-no-hub")}
# So that CPUs with and without bf16 compute alike. The tests of bf16 ask for it themselves.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
# Tests run side by side, where threads that spin as they wait take the cores from each other.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# A background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Most objects here belong to torch and Google's clients, and frequent passes over them find nothing.
gc.set_threshold(50_000)
shortcuts.in_every_process()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

pytest_plugins = [
    "tests.support.services.storage",
    "tests.support.services.s3",
    "tests.support.services.google",
    "tests.support.services.model_registry",
    "tests.support.services.endpoints",
    "tests.support.services.kubernetes",
    "tests.support.services.hub",
]


def pytest_configure(config):
    if warm.VARIABLE not in os.environ:  # xdist's workers inherit it
        stack = contextlib.ExitStack()
        stack.enter_context(warm.serving())
        config.add_cleanup(stack.close)


def pytest_collection_finish():
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left with one at the end."""
    slowest = (
        "test_pipeline.py",
        "test_faults.py",
        "test_rollout_faults.py",
        "test_auto.py",
        "test_fixed_cost.py",
        "test_gpu_path.py",
        "test_replicas.py",
        "test_searches.py",
        "test_champion.py",
        "test_register.py",
        "test_rollout.py",
        "test_cloud_runs.py",
        "test_money.py",
        "test_multi_label.py",
        "test_custom_loop.py",
        "test_composing.py",
        "test_gate.py",
        "test_false_starts.py",
        "test_deploying.py",
    )
    items.sort(key=lambda item: item.path.name not in slowest)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder of 4 classes of 30 drawn images."""
    from pipelines.local.demo import draw_images

    folder = tmp_path_factory.mktemp("shapes")
    draw_images(folder, per_class=30)
    return folder


@pytest.fixture(scope="session")
def dataset(shapes, tmp_path_factory):
    """Those images, prepared. Tests that damage a dataset make their own."""
    from tests.support.image_sets import prepared

    return prepared(shapes, tmp_path_factory.mktemp("prepared")).dataset


@pytest.fixture
def cold(monkeypatch):
    """Processes start as a user's would, and not as forks of the server in tests/support/warm."""
    monkeypatch.setenv(warm.VARIABLE, "")


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    """A developer's own shardline.toml must not reach the tests, nor they the developer's home."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.with_name(f"{tmp_path.name}-state")))


@pytest.fixture
def forking():
    """A forked child crashes if it frees what earlier tests left, such as objects whose threads it lacks."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
