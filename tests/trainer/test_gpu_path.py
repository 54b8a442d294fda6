"""What matters on a GPU, shown on a CPU with injected errors and a device that gives a GPU's answers."""

import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch

from tests.support.training import assert_same_weights, interrupt, job_for, run, train, weights
from trainer.errors import DivergedError, InputError, PermanentError
from trainer.launch import replica
from trainer.launch.cluster import Cluster
from trainer.prediction.classifier import Classifier
from trainer.session import Session, devices
from trainer.session.ranks import is_lost_peer
from trainer.training import batch_norm, compiling
from trainer.workspace.failure import find_failure

TIMM = {"model": "test_resnet", "pretrained": False, "code": "none"}


@pytest.fixture
def device(monkeypatch):
    device = devices.Device()
    monkeypatch.setattr("trainer.session.session.open_device", lambda *_, **__: device)
    return device


@pytest.fixture
def inputs():
    """The size and type of each training pass's first convolution."""
    seen = []

    def note(layer, arguments, output):
        if isinstance(layer, torch.nn.Conv2d) and layer.in_channels == 3 and layer.training:
            seen.append((arguments[0].shape[-1], output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield seen


def test_ranks_with_few_images_take_the_steps_of_one_process(dataset):
    settings = {"model": "tiny_models:normalised", "batch_size": 10, "epochs": 1}
    job = job_for(dataset, "ranks", processes_per_replica=3, **settings)
    done = subprocess.run(
        [sys.executable, "-m", "trainer.task", *job.arguments()], capture_output=True, text=True
    )
    assert "statistics over all devices" in done.stdout + done.stderr
    assert_same_weights(job.model, train(dataset, **settings), tolerance=1e-4)


@pytest.mark.parametrize(
    "batch, pass_size, ranks, pretrained, expected",
    [
        (32, 16, 2, True, "own"),
        (32, 2, 16, True, "frozen"),
        (32, 2, 16, False, "shared"),
        (31, 16, 2, True, "shared"),
        (32, 8, 4, True, "shared"),
        (32, 2, 1, True, "frozen"),
        (32, 2, 2, True, "frozen"),
        (32, 2, 2, False, "shared"),
        (32, 2, 1, False, "own"),
        (5, 1, 2, False, "own"),
    ],
)
def test_which_statistics_batch_norm_takes(batch, pass_size, ranks, pretrained, expected):
    assert batch_norm.statistics_for(batch, pass_size, ranks, pretrained) == expected


def test_tiny_passes_keep_pretrained_statistics_and_draw_a_warning_without_them(dataset, capsys):
    settings = {"model": "tiny_models:normalised", "epochs": 1, "device_batch_size": 2}
    first = train(dataset, **settings)
    assert "BatchNorm sees only 2 images" in capsys.readouterr().err
    tuned = weights(train(dataset, initial_weights=f"{first.location}/model.safetensors", **settings))
    assert torch.equal(tuned["1.running_var"], weights(first)["1.running_var"])
    assert not torch.equal(tuned["1.weight"], weights(first)["1.weight"])


@pytest.mark.parametrize("library", ["cudnn", "cublas"])
def test_a_librarys_own_words_for_no_memory_lead_to_smaller_passes(dataset, library, capsys):
    train(dataset, model=f"tiny_models:{library}_fits_four", epochs=1)
    assert "passes of up to 4 images" in capsys.readouterr().err


def test_a_gpu_that_the_build_has_no_code_for_is_not_retried(dataset):
    job = job_for(dataset, model="tiny_models:has_no_kernel")
    with pytest.raises(InputError, match="no code for this GPU"):
        run(job)
    assert find_failure(job.run)


@pytest.mark.parametrize(
    "said, is_echo",
    [
        ("ncclRemoteError: A call failed possibly due to a network error or a remote process exiting", True),
        (
            "ncclSystemError: System call failed. Last error: socketProgress: Connection closed by remote peer",
            True,
        ),
        ("Watchdog caught collective operation timeout", True),
        (
            "ncclSystemError: System call failed. Last error: Error while creating shared memory segment",
            False,
        ),
        ("ncclUnhandledCudaError: Call to CUDA function failed", False),
    ],
)
def test_nccls_own_errors_are_not_taken_for_a_lost_peer(said, is_echo):
    assert is_lost_peer(torch.distributed.DistBackendError(said)) == is_echo


@pytest.mark.parametrize(
    "said, kind",
    [
        ("ncclInvalidUsage: Last error: Duplicate GPU detected", "permanent"),
        ("ncclUnhandledCudaError: Last error: Cuda failure 2 'out of memory'", "out_of_memory"),
    ],
)
def test_nccl_errors_that_would_come_again_end_the_run(dataset, monkeypatch, said, kind):
    def refuse(*_):
        raise torch.distributed.DistBackendError(said)

    monkeypatch.setattr(devices.Device, "join_group", refuse)
    job = job_for(dataset)
    with pytest.raises(PermanentError, match="Last error"):
        run(job)
    assert find_failure(job.run).kind == kind


def test_one_overflow_in_fp16_costs_a_step_and_constant_ones_end_the_run(dataset, device):
    device.half_type, device.steps_between_reads = torch.float16, devices.Gpu.steps_between_reads
    model = train(dataset, model="tiny_models:overflows_once", epochs=4, checkpoint_every_steps=1)
    epochs = model.completion.training.epochs
    assert epochs[-1].loss < epochs[0].loss and epochs[-1].validation_loss is not None
    assert all(tensor.isfinite().all() for tensor in weights(model).values())
    with pytest.raises(DivergedError, match="precision=fp32"):
        train(dataset, model="tiny_models:keeps_overflowing", epochs=4)


def test_the_memory_trial_keeps_a_margin_and_is_no_part_of_the_peak(dataset, device, monkeypatch):
    device.spare_bytes, events, empty = 123_457, [], torch.empty
    device.reset_memory_stats = lambda: events.append("forgotten")
    device.peak_memory = lambda: len(events)

    def allocate(*size, **options):
        events.extend(["spare"] if size == (device.spare_bytes,) else [])
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    assert train(dataset, epochs=1).completion.training.peak_gpu_memory_bytes == 2
    assert events == ["spare", "forgotten"]


@pytest.fixture
def compiled_passes(monkeypatch):
    """The real torch.compile, with a back end that needs no C compiler and notes each pass."""
    passes, compile_ = [], torch.compile

    def backend(graph, examples):
        return lambda *arguments: passes.append(1) or graph(*arguments)

    monkeypatch.setattr(
        torch, "compile", lambda network, **options: compile_(network, backend=backend, **options)
    )
    yield passes
    torch._dynamo.reset()


def test_compiling_goes_by_the_seconds_that_remain(dataset, device, monkeypatch, compiled_passes):
    device.gains_by_compiling = True
    monkeypatch.setattr(Session, "shares_gradients", True)
    monkeypatch.setattr(compiling, "pass_seconds", lambda *_: compiling.SECONDS_TO_REPAY / 10)
    job = interrupt(job_for(dataset, model="tiny_models:traced", checkpoint_every_steps=1), 12)
    assert len(compiled_passes) > 3
    compiled_passes.clear()
    assert run(job).completion.training.resumed_from_step > 2 and not compiled_passes
    device.gains_by_compiling = False
    train(dataset, "older", model="tiny_models:traced")
    assert not compiled_passes


def test_a_backward_pass_that_does_not_compile_trains_uncompiled(dataset, monkeypatch, capsys):
    from torch._dynamo.backends.common import aot_autograd

    def fail(graph, examples):
        raise RuntimeError("ptxas fatal")

    backend, compile_ = (
        aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=fail),
        torch.compile,
    )
    monkeypatch.setattr(
        torch, "compile", lambda network, **options: compile_(network, backend=backend, **options)
    )
    model = train(dataset, "asked", compile=True)
    torch._dynamo.reset()
    assert "could not be compiled" in capsys.readouterr().err
    assert_same_weights(model, train(dataset))


def test_a_step_broadcasts_no_buffers_and_machines_exchange_half_precision(dataset, device, monkeypatch):
    device.half_type = torch.bfloat16
    monkeypatch.setattr(Session, "shares_gradients", True)
    sent, all_reduce = [], torch.distributed.all_reduce
    monkeypatch.setattr(
        torch.distributed,
        "all_reduce",
        lambda tensor, **options: sent.append(tensor.dtype) or all_reduce(tensor, **options),
    )
    monkeypatch.setattr(
        torch.nn.parallel.DistributedDataParallel, "_sync_buffers", lambda self: sent.append("buffers")
    )
    near = train(dataset, "near", **TIMM, epochs=1).completion.training
    assert not sent
    monkeypatch.setattr(Session, "spans_machines", True)
    far = train(dataset, "far", **TIMM, epochs=1).completion.training
    assert set(sent) == {torch.bfloat16} and len(sent) >= far.steps
    assert far.epochs[0].loss == pytest.approx(near.epochs[0].loss, rel=0.02)


def test_a_cpu_takes_bf16_only_where_it_has_the_instructions(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(devices, "CPU_INFO", Path("cpuinfo"))
    assert not devices.cpu_has_bf16()
    for flags, expected in (
        ("avx2 avx512f avx512_vnni", False),
        ("avx512_bf16 vaes", True),
        ("amx_bf16", True),
    ):
        Path("cpuinfo").write_text(f"flags\t: fpu {flags}\n")
        assert devices.cpu_has_bf16() == expected


def test_on_such_a_cpu_timms_models_train_and_resume_in_bf16_and_are_judged_in_fp32(
    dataset, monkeypatch, inputs
):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    settings = TIMM | {"epochs": 1, "batch_size": 32, "checkpoint_every_steps": 1}
    unbroken = train(dataset, "unbroken", **settings)
    assert_same_weights(run(interrupt(job_for(dataset, **settings), 3)), unbroken)
    assert set(inputs) == {(32, torch.bfloat16)}
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    inputs.clear()
    Classifier(unbroken.location).logits(images)
    train(dataset, **settings, precision="fp32")
    train(dataset, epochs=1)  # a user's own network
    assert set(inputs) == {(32, torch.float32)}


def test_early_epochs_take_smaller_images_and_a_resume_stays_exact(dataset, inputs):
    settings = TIMM | {"image_size": 128, "epochs": 6, "batch_size": 48, "checkpoint_every_steps": 1}
    unbroken = train(dataset, "unbroken", **settings)
    assert [size for size, _ in inputs[-12:]] == [96] * 8 + [128] * 4
    for beats in (6, 16):
        resumed = run(interrupt(job_for(dataset, f"out{beats}", **settings), beats))
        assert resumed.completion.training.resumed_from_step > 0
        assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize(
    "settings",
    [
        {"epochs": 5},
        {"progressive": False},
        {"patience": 2},
        {"augment": "text"},
        {"model": "test_vit"},
        {"image_size": 96},
    ],
)
def test_some_trainings_keep_one_size(dataset, inputs, settings):
    train(dataset, **TIMM | {"image_size": 128, "epochs": 6, "batch_size": 96} | settings)
    assert len(set(inputs)) == 1


def test_the_download_goes_on_while_torch_is_imported(dataset, monkeypatch, tmp_path):
    importing = threading.Event()
    monkeypatch.setattr(replica.os, "environ", {})
    monkeypatch.setattr(replica, "_start_fork_server", lambda job: importing.set())
    monkeypatch.setattr(replica, "_prepare_data", lambda *_: importing.wait(20))
    overlapped = []
    monkeypatch.setattr(replica, "_run_elastic", lambda *arguments: overlapped.append(arguments[-1]))
    replica.run_workers(job_for(dataset), Cluster.from_spec(None), types.SimpleNamespace(), str(tmp_path))
    assert overlapped == [True]
