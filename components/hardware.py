"""The machines that Vertex AI rents, and which of them go with which settings."""

import math
import re
from dataclasses import dataclass

from trainer.errors import InputError, did_you_mean
from trainer.settings import Settings
from trainer.trainers.trainer import trainer_for
from trainer.workspace.job import Accelerator

WORKSTATION = "local"
ANY_CARD = "any"  # the machine type and chip of gpuxN, which only a Kubernetes cluster can place


@dataclass(frozen=True)
class Machine:
    """What one replica runs on."""

    machine_type: str
    accelerator: Accelerator = "cpu"
    devices: int = 1  # GPUs, or the TPU devices of the whole slice; a CPU machine counts as one
    chip: str = ""  # as in the presets' names: t4, v100, v5e
    accelerator_type: str = ""  # the API's name; blank where the machine type says it all
    tpu_topology: str = ""
    hosts: int = 1  # above one only for a TPU pod

    @property
    def is_workstation(self) -> bool:
        return self.machine_type == WORKSTATION


# For each GPU: the API's name, and the machine that its preset takes for each count.
GPUS: dict[str, tuple[str, dict[int, str]]] = {
    "t4": ("NVIDIA_TESLA_T4", {n: f"n1-standard-{8 * n}" for n in (1, 2, 4)}),
    "p4": ("NVIDIA_TESLA_P4", {n: f"n1-standard-{8 * n}" for n in (1, 2, 4)}),
    "v100": ("NVIDIA_TESLA_V100", {n: f"n1-standard-{8 * n}" for n in (1, 2, 4, 8)}),
    "l4": ("NVIDIA_L4", {n: f"g2-standard-{12 * n}" for n in (1, 2, 4, 8)}),
    "a100": ("NVIDIA_TESLA_A100", {n: f"a2-highgpu-{n}g" for n in (1, 2, 4, 8)} | {16: "a2-megagpu-16g"}),
    "a100-80gb": ("NVIDIA_A100_80GB", {n: f"a2-ultragpu-{n}g" for n in (1, 2, 4, 8)}),
    "h100": ("NVIDIA_H100_80GB", {n: f"a3-highgpu-{n}g" for n in (1, 2, 4, 8)}),
    "h100-mega": ("NVIDIA_H100_MEGA_80GB", {8: "a3-megagpu-8g"}),
    "h200": ("NVIDIA_H200_141GB", {8: "a3-ultragpu-8g"}),
    "b200": ("NVIDIA_B200", {8: "a4-highgpu-8g"}),
    "rtx6000": ("NVIDIA_RTX_PRO_6000", {n: f"g4-standard-{48 * n}" for n in (1, 2, 4, 8)}),
}
FLEX_START_GPUS = ("l4", "a100", "a100-80gb", "h100", "h100-mega", "h200", "b200")
# CUDA 12.6 builds stop at sm_90.
NEEDS_NEWER_TORCH = {"b200": "sm_100", "rtx6000": "sm_120"}
NEWER_TORCH_INDEX = "https://download.pytorch.org/whl/cu130"  # torch 2.14 has no build between the two
MOST_STEP_GB = 624  # Vertex's limit
STEP_CPUS = (4, 8, 16, 32)  # of the E2 machines that Vertex gives steps; the first is its default

CPU_SIZES = {
    "n1-standard": (4, 8, 16, 32, 64, 96),
    "n1-highmem": (2, 4, 8, 16, 32, 64, 96),
    "n1-highcpu": (16, 32, 64, 96),
    "n2-standard": (4, 8, 16, 32, 48, 64, 80),
    "n2-highmem": (2, 4, 8, 16, 32, 48, 64, 80),
    "n2-highcpu": (16, 32, 48, 64, 80),
    "e2-standard": (4, 8, 16, 32),
    "e2-highmem": (2, 4, 8, 16),
    "e2-highcpu": (16, 32),
    "c2-standard": (4, 8, 16, 30, 60),
    "m1-ultramem": (40, 80, 160),
    "m1-megamem": (96,),
}
# N1 machines take their GPUs as an attachment: the most vCPUs that each count may have.
N1_MOST_CPUS = {"t4": {1: 16, 2: 32, 4: 96}, "p4": {1: 16, 2: 32, 4: 96}, "v100": {1: 8, 2: 16, 4: 32, 8: 96}}


def _gpu(chip: str, count: int, machine_type: str) -> Machine:
    return Machine(machine_type, "gpu", count, chip, GPUS[chip][0])


def _presets() -> dict[str, Machine]:
    presets = {"cpu": Machine("n1-standard-16")}
    for chip, (_, machine_types) in GPUS.items():
        presets |= {f"{chip}x{count}": _gpu(chip, count, name) for count, name in machine_types.items()}
    for chip, family in (("v5e", "ct5lp-hightpu"), ("v6e", "ct6e-standard")):
        for chips, hosts, topology in ((1, 1, "1x1"), (4, 1, "2x2"), (8, 1, "2x4"), (16, 4, "4x4")):
            machine_type = f"{family}-{chips // hosts}t"
            presets[f"{chip}-{chips}"] = Machine(machine_type, "tpu", chips, chip, "", topology, hosts)
    return presets


def _machine_types() -> dict[str, Machine]:
    """Every machine by its type; an N1 with GPUs as n1-highmem-32+v100x4."""
    machines = [
        *(Machine(f"{family}-{size}") for family, sizes in CPU_SIZES.items() for size in sizes),
        *(_gpu("l4", 1, f"g2-standard-{size}") for size in (4, 8, 16, 32)),
        *(
            machine
            for machine in PRESETS.values()
            if not machine.machine_type.startswith("n1-") and machine.hosts == 1
        ),
    ]
    named = {machine.machine_type: machine for machine in machines}
    for n1 in [name for name in named if name.startswith("n1-")]:
        for chip, limits in N1_MOST_CPUS.items():
            for count, most_cpus in limits.items():
                if int(n1.rpartition("-")[2]) <= most_cpus:
                    named[f"{n1}+{chip}x{count}"] = _gpu(chip, count, n1)
    return named


PRESETS = _presets()
MACHINES = PRESETS | _machine_types()


def machine_for(settings: Settings) -> Machine:
    """The machine that the settings name. Refuses what Vertex would refuse, or would rent and then leave idle."""
    name = settings.hardware
    machine = _named(name)
    if machine.accelerator == "tpu" and settings.replicas != 1:
        raise InputError(
            f"hardware={name} needs replicas=1: a TPU job is one slice. For more chips take a larger one: "
            f"{', '.join(preset for preset, other in PRESETS.items() if other.accelerator == 'tpu')}."
        )
    if settings.strategy == "flex_start" and machine.chip not in FLEX_START_GPUS:
        valid = ", ".join(preset for preset, other in PRESETS.items() if other.chip in FLEX_START_GPUS)
        raise InputError(
            f"strategy=flex_start is not offered for hardware={name}. "
            f"Use standard or spot, or one of: {valid}."
        )
    if settings.strategy == "spot" and machine.hosts > 1:
        raise InputError(
            f"strategy=spot is not offered for TPU pods such as {name}. Use standard, or {machine.chip}-8."
        )
    processes = settings.processes_per_replica
    if machine.accelerator != "cpu" and processes != "auto" and processes > machine.devices:
        raise InputError(
            f"processes_per_replica={processes} needs as many devices, and hardware={name} has "
            f"{machine.devices}. Leave it at auto."
        )
    return machine


def workstation(card: str, gpus: int) -> str:
    """The `hardware` of a replica with GPUs of this machine, such as local-rtx-4090x2."""
    words = [
        word for word in re.findall(r"[a-z0-9]+", card.lower()) if word not in ("nvidia", "geforce", "tesla")
    ]
    return f"{WORKSTATION}-{'-'.join(words) or 'gpu'}x{gpus}"


def caution(settings: Settings) -> str:
    """A warning about settings that Vertex may refuse although its documents allow them, or ""."""
    machine = machine_for(settings)
    if machine.chip == "h100" and machine.devices < 8 and settings.strategy == "standard":
        return (
            f"Compute Engine rents fewer than eight H100s only on Spot or Flex-start, so Vertex may refuse "
            f"hardware={settings.hardware}. If it does, set strategy=flex_start or strategy=spot."
        )
    return ""


def gpus_of(settings: Settings) -> int:
    """The GPUs of one replica."""
    machine = machine_for(settings)
    return machine.devices if machine.accelerator == "gpu" else 0


def cached_bytes(data_bytes: int, settings: Settings, auto_gb: float) -> int:
    """How much of a bucket's data a training machine keeps on its disk. A custom loop's records are copied whole."""
    if not trainer_for(settings).uses_dataset:
        return data_bytes
    return min(
        data_bytes, round(1e9 * (auto_gb if settings.disk_cache_gb == "auto" else settings.disk_cache_gb))
    )


def step_resources(
    count: int, total_bytes: int, most_cpus: int = STEP_CPUS[-1], held_bytes: int = 0
) -> tuple[str, str]:
    """CPU and memory limits for the steps that read every image. Vertex picks their machine from these."""
    # Decoding time follows the bytes for large photographs and the count for small ones.
    work = max(count, total_bytes // 200_000)
    cpus = 4 if work <= 10_000 else 8 if work <= 50_000 else 16 if work <= 150_000 else 32
    held = min(math.ceil(held_bytes / 1e9), MOST_STEP_GB)
    cpus = min(max(cpus, next((size for size in STEP_CPUS if 4 * size >= held), STEP_CPUS[-1])), most_cpus)
    return str(cpus), f"{max(4 * cpus, held)}G"


def _named(given: str) -> Machine:
    name = re.sub(r"\s", "", given).replace("×", "x").removeprefix("tpu-")
    name += "x1" if name.rpartition("+")[2] in GPUS else ""
    if name in MACHINES:
        return MACHINES[name]
    if re.fullmatch(r"v[23]-\d+", name):
        raise InputError(
            f"hardware={given} cannot train: on TPU v2 and v3, PyTorch/XLA runs two devices in one process, "
            "where they cannot form a process group. Use v5e-8 or v6e-8."
        )
    if own := re.fullmatch(rf"{WORKSTATION}-([a-z0-9-]+)x([1-9]\d*)", name):
        return Machine(WORKSTATION, "gpu", int(own[2]), accelerator_type="ACCELERATOR_TYPE_UNSPECIFIED")
    if some := re.fullmatch(r"gpux([1-9]\d?)", name):
        return Machine(ANY_CARD, "gpu", int(some[1]), ANY_CARD)
    machine_type, _, gpus = name.rpartition("+")
    if machine_type and (hosts := [other for other in MACHINES if other.endswith(f"+{gpus}")]):
        raise InputError(
            f"hardware={given}: {gpus} does not fit {machine_type}. Use one of: {', '.join(hosts)}."
        )
    if siblings := [
        preset for preset in PRESETS if preset.startswith(re.sub(r"(?<=x)\d+$", "", gpus) or "?")
    ]:
        raise InputError(
            f"There is no hardware={given}. One machine can be: {', '.join(siblings)}. "
            "Set replicas for several machines."
        )
    raise InputError(
        f"Unknown hardware '{given}'.{did_you_mean(name, MACHINES)} Use a machine type such as "
        f"n1-highmem-16, one with GPUs such as n1-highmem-32+v100x4, or a preset: {', '.join(PRESETS)}."
    )
