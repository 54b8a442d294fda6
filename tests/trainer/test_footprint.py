import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from trainer.export.footprint import Footprint, footprint_of, measure
from trainer.export.graph import EndToEnd, graph_of
from trainer.export.int8_weights import round_weights, with_int8_weights
from trainer.export.runtime import Runtime
from trainer.networks import models
from trainer.settings import Settings

SIZE = 32
ARCHITECTURES = ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"]


def described(architecture, int8_weights):
    config = models.describe(architecture, ["a", "b", "c"], SIZE, SIZE, "white")
    return config.model_copy(update={"int8_weights": int8_weights})


@torch.no_grad()
def as_if_trained(config):
    torch.manual_seed(1)
    network = models.build(config)
    for tensor in network.parameters():
        tensor.add_(torch.randn_like(tensor), alpha=0.02)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var.uniform_(0.5, 2)
            layer.weight[:2] = torch.tensor([0, 1e-41])  # published weights have such dead channels
    return EndToEnd(network, config, 0.7)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_rounded_weights_are_stored_in_a_smaller_file_of_the_foreseen_size(architecture, tmp_path):
    config = described(architecture, int8_weights=True)
    model = as_if_trained(config)
    round_weights(model.network)
    floats = graph_of(model, SIZE)
    graph = with_int8_weights(floats)
    onnx.checker.check_model(graph)
    assert len(graph) < 0.7 * len(floats)
    assert 0 <= footprint_of(config).mb - len(graph) / 1e6 < 0.005

    images = np.random.default_rng(0).integers(0, 256, (4, SIZE, SIZE, 3), np.uint8)
    for ours, theirs in zip(Runtime(graph, SIZE).outputs(images), model(torch.tensor(images)), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)

    def kernels(graph):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
        onnxruntime.InferenceSession(graph, options)
        return sorted(node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node)

    assert kernels(graph) == kernels(floats)


def test_weights_that_were_not_rounded_stay_whole():
    config = described("test_vit", int8_weights=False)
    graph = graph_of(as_if_trained(config), SIZE)
    assert len(with_int8_weights(graph)) == len(graph)
    state = torch.get_rng_state()
    foreseen, measured = footprint_of(config), measure(graph, SIZE)
    assert torch.equal(state, torch.get_rng_state())
    assert measured.mb == len(graph) / 1e6 and 0 <= foreseen.mb - measured.mb < 0.005
    assert measured.latency_ms > 0 and measured.cpu in measured.summary


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({}, ""),
        ({"max_model_mb": 20.004, "max_latency_ms": 1234.5}, ""),
        ({"max_model_mb": 20}, "20.004 MB is over max_model_mb=20"),
        (
            {"max_model_mb": 6, "max_latency_ms": 5},
            "20 MB is over max_model_mb=6, and 1230 ms on Z80 is over max_latency_ms=5",
        ),
    ],
)
def test_a_footprint_names_the_limits_that_it_breaks(limits, words):
    assert Footprint(mb=20.004, latency_ms=1234.5, cpu="Z80").exceeds(Settings(**limits)) == words


def test_a_footprint_is_read_without_pytorch_or_the_runtime():
    blocked = "import sys; sys.modules.update(torch=None, onnx=None, onnxruntime=None)"
    subprocess.run([sys.executable, "-c", f"{blocked}; import trainer.export.footprint"], check=True)
