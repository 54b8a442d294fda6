"""Chooses the candidates of model=auto from the size of the data, the hardware and max_hours. It reads no files."""

import re

from components.hardware import ANY_CARD, machine_for
from trainer.data.sampling import likely_embedded
from trainer.export.footprint import has_limits
from trainer.settings import CandidateKind, Settings
from trainer.workspace.candidates import Candidate

SMALL, SMALLEST = "mobilenetv3_large_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k"
LARGE, LARGER_BACKBONE = "convnext_tiny.in12k_ft_in1k", "facebook/dinov2-base"
# Rough rates that a device sustains, in billions of multiply-adds a second. Only the CPU's is measured.
CPU_CORE_RATE = 25
CHIP_RATES = {"p4": 1200, "t4": 4500, "l4": 6000, "v100": 11_000, ANY_CARD: 4500}
OTHER_CHIP_RATE = 25_000
# Billions of multiply-adds for one image at 224 px. Training takes three times as many. A MobileNet waits for
# memory, so it counts for more than it does.
COSTS = {SMALL: 0.5, SMALLEST: 0.2, LARGE: 4.5}
BACKBONE_COSTS = {"large|giant|huge": 81.0, "base": 23.0, "": 6.1}
LAPTOP_SECONDS = 600  # for fine-tuning, and as much again for embedding
SHARE_OF_MAX_HOURS = 0.5
EMBEDDING_SIZES, TUNING_SIZES = (224, 126), (224, 160, 128)
FEWEST_EPOCHS = 3
BACKBONE_EPOCHS_SHARE = 0.5  # the backbone needs fewer epochs, since it starts from a fitted head
MOST_FOR_A_LAYER_PROBE = 50_000  # training images; every rank holds about 25 KB for each
MOST_FOR_A_LARGER_PROBE = (
    10_000  # its features are twice as many, and solving for them takes their square in memory
)
FROZEN_ON_A_CPU = 0.25  # the lowest layers have the most pixels, and the least to learn
SIZES_OF_MEMBERS = 1.15  # how far apart they may be, since an ensemble gives both the same image


def candidates_for(
    settings: Settings, images: int, laptop_cores: int = 0, embeds: bool = True, replica_cpus: int = 0
) -> list[Candidate]:
    """Returns the candidates that fit the budget, in their order. An image_size or epochs that was set is kept.

    `images` is the size of the training split. `embeds` is False when there is no backbone, which leaves only
    fine-tuning. `laptop_cores` is 0 on rented machines, and `replica_cpus` is 0 if the machine type gives the number.
    """
    budget = Budget(settings, images, laptop_cores, replica_cpus)
    seconds, is_cpu = budget.seconds, budget.is_cpu
    linear, probes = budget.probe("linear", settings.embedding_model), []
    reads_layers = settings.allows("layers") or settings.allows("ensemble") or wants_student(settings)
    if embeds and reads_layers and images <= MOST_FOR_A_LAYER_PROBE:
        probes.append(budget.probe("layers", settings.embedding_model))
        others = backbones_for(settings)[1:] if images <= MOST_FOR_A_LARGER_PROBE else []
        larger = (budget.probe("layers", name) for name in others)
        probes += [
            item.model_copy(update={"variant": "larger"}) for item in larger if item.seconds <= seconds / 4
        ]
    if embeds and not is_cpu:
        seconds -= sum(probe.seconds for probe in probes or [linear])

    tuned = []
    tunes_backbone = embeds and (not (laptop_cores and is_cpu) or budget.is_named("backbone"))
    for model in [SMALL] if is_cpu else [SMALL, LARGE] if images <= MOST_FOR_A_LAYER_PROBE else [LARGE]:
        published = budget.tuned("published", model, seconds / (1 + tunes_backbone))
        is_needed = not embeds or budget.is_set("epochs") or budget.is_named("published")
        if published.seconds <= seconds or is_needed:
            tuned.append(published)
            seconds -= published.seconds
    if probes and tuned and can_join(probes[0], tuned[0]):
        tuned.insert(1, _ensemble(probes[0], tuned[0]))
    if tunes_backbone and (backbone := budget.tuned_backbone(linear, seconds)):
        tuned.append(backbone)
    if embeds and (
        not probes or not settings.allows("layers") or "backbone" in (item.kind for item in tuned)
    ):
        probes.append(linear.model_copy(update={"seconds": 0.0}) if probes else linear)
    return _allowed([*probes, *tuned], settings)


def _allowed(found: list[Candidate], settings: Settings) -> list[Candidate]:
    """Keeps what `candidates` allows and what that is made from. The first stays too, since it embeds the images."""
    needed = {key for item in found if settings.allows(item.kind) for key in (item.key, *item.sources)}
    unfit = {"unfit": f"candidates={settings.candidates} leaves it out"}
    return [
        item if settings.allows(item.kind) else item.model_copy(update=unfit)
        for item in found
        if item.key in needed or item is found[0]
    ]


def wants_student(settings: Settings, all_fit: bool = False) -> bool:
    """Whether a student is of use. `all_fit` says that every other candidate is within the limits."""
    is_limited = has_limits(settings) and not all_fit
    is_asked_for = settings.unlabelled != "none" or "student" in settings.candidates
    return settings.allows("student") and (is_limited or is_asked_for)


def published_for(settings: Settings) -> list[str]:
    """The timm models whose weights a search may need."""
    models = [SMALL] if machine_for(settings).accelerator == "cpu" else [SMALL, LARGE]
    return [*models, SMALLEST] if has_limits(settings) else models


def backbones_for(settings: Settings) -> list[str]:
    """The backbones that a search may need. One that the user names is the only one."""
    is_alone = machine_for(settings).accelerator == "cpu" or "embedding_model" in settings.model_fields_set
    return [settings.embedding_model] if is_alone else [settings.embedding_model, LARGER_BACKBONE]


def compute_rate(settings: Settings, laptop_cores: int = 0, replica_cpus: int = 0) -> float:
    """Estimates the billions of multiply-adds a second that all the replicas do together."""
    machine = machine_for(settings)
    if machine.accelerator != "cpu":
        chip = "t4" if laptop_cores else machine.chip  # a workstation's card may be anything
        return CHIP_RATES.get(chip, OTHER_CHIP_RATE) * machine.devices * settings.replicas
    if laptop_cores:
        return CPU_CORE_RATE * laptop_cores
    cpus = replica_cpus or int(machine.machine_type.rpartition("-")[2])
    return CPU_CORE_RATE * cpus // 2 * settings.replicas


def cost_of(model: str) -> float:
    """The cost of one of the search's own networks, or a guess from a backbone's name."""
    guesses = (cost for words, cost in BACKBONE_COSTS.items() if re.search(words, short_name(model).lower()))
    return COSTS.get(model) or next(guesses)


def backbone_for(settings: Settings) -> Candidate:
    """Returns the backbone that embeds the images for a named model's audit. It has an image size of its own."""
    size = EMBEDDING_SIZES[machine_for(settings).accelerator == "cpu"]
    return Candidate(name="embeddings", kind="linear", model=settings.embedding_model, image_size=size)


def covers(tried: list[Candidate], wanted: list[Candidate]) -> bool:
    """Whether `tried` holds each of the `wanted` candidates, or a larger one in its place.

    What is made from other candidates does not count, and nor does a student's size: timing noise may decide those.
    """

    def stands_for(had: Candidate, item: Candidate) -> bool:
        if had.kind == "student":
            return item.key in ("student", "published-small")
        is_as_large = had.image_size >= item.image_size and had.epochs >= item.epochs
        return had.key == item.key and is_as_large and len(had.parts) >= len(item.parts)

    return all(
        any(stands_for(had, item) for had in tried) for item in wanted if item.epochs or not item.sources
    )


def short_name(model: str) -> str:
    return model.partition(".")[0] if model in COSTS else model.rstrip("/").rpartition("/")[2]


class Budget:
    def __init__(self, settings: Settings, images: int, laptop_cores: int = 0, replica_cpus: int = 0) -> None:
        self._settings, self._images = settings, images
        self._rate = compute_rate(settings, laptop_cores, replica_cpus)
        self.is_cpu = machine_for(settings).accelerator == "cpu"
        self.seconds = SHARE_OF_MAX_HOURS * settings.max_hours * 3600
        if laptop_cores and self.is_cpu:
            self.seconds = min(self.seconds, LAPTOP_SECONDS)

    def is_set(self, name: str) -> bool:
        return name in self._settings.model_fields_set

    def is_named(self, kind: CandidateKind) -> bool:
        return kind in self._settings.candidates.split(",")

    def sizes(self, usual: tuple[int, ...]) -> tuple[int, ...]:
        return (self._settings.image_size,) if self.is_set("image_size") else usual

    def spend(self, lineup: list[Candidate], unlabelled: int) -> None:
        """Takes off what comes before a student: the other candidates, and the teacher's pass over new images."""
        teacher = max(cost_of(item.model) * (item.image_size / 224) ** 2 for item in lineup)
        others = (
            item for item in lineup if item.key != "published-small" and (item.epochs or not self.is_cpu)
        )
        self.seconds -= sum(item.seconds for item in others) + unlabelled * teacher / self._rate

    def probe(self, kind: CandidateKind, model: str) -> Candidate:
        share = likely_embedded(self._images) / self._images if self._images else 1
        seconds = {size: share * self._pass_seconds(model, size) for size in self.sizes(EMBEDDING_SIZES)}
        size = next((size for size, each in seconds.items() if each <= self.seconds), min(seconds))
        name = f"{'linear head' if kind == 'linear' else 'layer probe'} on {short_name(model)}"
        return Candidate(name=name, kind=kind, model=model, image_size=size, seconds=seconds[size])

    def tuned(
        self, kind: CandidateKind, model: str, seconds: float, sizes: tuple[int, ...] = TUNING_SIZES
    ) -> Candidate:
        """Fits a fine-tuning into `seconds`, by lowering the image size first and then the epochs."""
        wanted = self._settings.epochs
        of_epoch = {size: 3 * self._pass_seconds(model, size) for size in self.sizes(sizes)}
        size = next((size for size, each in of_epoch.items() if wanted * each <= seconds), min(of_epoch))
        fitting = max(FEWEST_EPOCHS, int(seconds / of_epoch[size]))
        epochs = wanted if self.is_set("epochs") else min(wanted, fitting)
        return Candidate(
            name=f"student {short_name(model)}" if kind == "student" else short_name(model),
            kind=kind,
            model=model,
            image_size=size,
            epochs=epochs,
            seconds=epochs * of_epoch[size],
            variant="" if kind == "student" else "large" if model == LARGE else "small",
            freeze=FROZEN_ON_A_CPU if self.is_cpu and not self.is_set("freeze") else 0.0,
        )

    def tuned_backbone(self, linear: Candidate, seconds: float) -> Candidate | None:
        wanted = max(1, round(BACKBONE_EPOCHS_SHARE * self._settings.epochs))
        of_epoch, fewest = 3 * self._pass_seconds(linear.model, linear.image_size), min(wanted, FEWEST_EPOCHS)
        epochs = min(wanted, max(int(seconds / of_epoch), fewest if self.is_named("backbone") else 0))
        if epochs < fewest:
            return None
        changes = {"name": f"fine-tuned {short_name(linear.model)}", "kind": "backbone", "epochs": epochs}
        return linear.model_copy(update=changes | {"seconds": epochs * of_epoch, "sources": [linear.key]})

    def _pass_seconds(self, model: str, size: int) -> float:
        """Estimates the seconds of one forward pass over all the images."""
        return self._images / self._rate * cost_of(model) * (size / 224) ** 2


def can_join(probe: Candidate, tuned: Candidate) -> bool:
    sizes = probe.image_size, tuned.image_size
    return tuned.model == SMALL and max(sizes) <= SIZES_OF_MEMBERS * min(sizes)


def _ensemble(probe: Candidate, tuned: Candidate) -> Candidate:
    changes = {"name": f"ensemble of the layer probe and {tuned.name}", "kind": "ensemble", "seconds": 0.0}
    return probe.model_copy(update=changes | {"sources": [probe.key, tuned.key]})
