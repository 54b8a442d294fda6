"""Fits a search's candidates to max_model_mb and max_latency_ms, or refuses the limits before anything is trained."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

import torch

from components.jobs.search_budget import short_name
from trainer.errors import InputError, remedy
from trainer.export.footprint import Footprint, footprint_of, has_limits
from trainer.networks import layer_probe, models
from trainer.settings import Settings
from trainer.workspace.candidates import Candidate, Part
from trainer.workspace.model_folder import ModelConfig

# Timings vary, so a planned model uses only this share of max_latency_ms, and a remedy leaves as much room again.
LATENCY_SHARE = 0.9
SURELY_STORED = 0.97  # of the parameters; the export folds BatchNorm's into their neighbours


class Limits:
    """Measures untrained networks as they would be exported, on this machine."""

    def __init__(self, settings: Settings, class_count: int) -> None:
        self._settings, self._classes = settings, list(map(str, range(class_count)))
        self._latencies: dict[str, float] = {}
        self._smallest: list[Candidate] = []  # the last of each search that found nothing

    @property
    def has_refused(self) -> bool:
        return bool(self._smallest)

    def fitted(self, candidate: Candidate, may_round: bool = True) -> Candidate | None:
        """The candidate as it is, or else with int8 weights, or None if neither fits."""
        if not has_limits(self._settings):
            return candidate
        config, limit = self._config(candidate), self._settings.max_model_mb or math.inf
        with torch.device("meta"):
            millions = SURELY_STORED * sum(map(torch.numel, models.build(config).parameters())) / 1e6
        for int8 in (False, True) if may_round else (False,):
            if millions * (1 if int8 else 4) <= limit:
                measured = self._measured(candidate, int8)
                if not self._is_fast_enough(measured):
                    return None  # rounded weights are no faster
                if measured.mb <= limit:
                    return candidate.model_copy(update={"int8": int8})
        return None

    def first_fitting(self, options: Iterable[Candidate]) -> Candidate | None:
        """`options` come with the largest first."""
        option = None
        for option in options:
            if fitted := self.fitted(option):
                return fitted
        self._smallest += [option] if option else []
        return None

    def smaller_probes(self, probe: Candidate) -> list[Candidate]:
        """The largest probes that fit, among those that read only some of `probe`'s embeddings."""
        backbone, *others = (list(_cuts(part)) for part in probe.parts)
        # Cut any shorter, the small network would be no match for a student.
        chains = [[[cut] for cut in cuts] for cuts in (backbone, *(cuts[:2] for cuts in others))]
        if others:
            chains.insert(0, [[cut, others[0][min(1, len(others[0]) - 1)]] for cut in backbone])
        found: list[Candidate] = []
        for chain in chains:
            best = self.first_fitting(_probe_of(probe, parts) for parts in chain)
            if best and not any(all(part in larger.parts for part in best.parts) for larger in found):
                found.append(best)
        return found

    def in_full_precision(self, options: Iterable[Candidate]) -> Candidate | None:
        """The first that fits with no rounding, so that one is left if every int8 model fails its check."""
        return next(filter(None, (self.fitted(option, may_round=False) for option in options)), None)

    def probe_in_full_precision(self, probe: Candidate) -> Candidate | None:
        return self.in_full_precision(_probe_of(probe, [cut]) for cut in _cuts(probe.parts[-1]))

    def refuse(self) -> NoReturn:
        """Names the candidate that comes nearest to the limits, among those that `first_fitting` tried last."""
        measured = [(self._measured(item, int8=True), item) for item in self._smallest]
        nearest, candidate = min(measured, key=lambda pair: self._excess(pair[0]))
        self._refuse("No candidate fits", f"The nearest is {candidate}, with {nearest.brief}", nearest)

    def check_named(self, config: ModelConfig, code: bytes | None) -> None:
        if not has_limits(self._settings):
            return
        try:
            measured = footprint_of(config, code)
        except InputError:
            raise
        except Exception as error:  # neither the exporter's nor the runtime's have a common base
            raise InputError(
                f"model={config.architecture} has no ONNX export, so it cannot be held to a limit: "
                f"{str(error).strip().partition(chr(10))[0][:300]}. Name another model, or leave the limits out.",
                remedies=[remedy("Do without limits.", max_model_mb=0, max_latency_ms=0)],
            ) from None
        if self._excess(measured) > 1:
            figures = f"It would have {measured.brief}"
            self._refuse(f"model={config.architecture} does not fit", figures, measured, can_search=True)

    def _refuse(self, finding: str, figures: str, nearest: Footprint, can_search: bool = False) -> NoReturn:
        settings, needed = self._settings, {}
        if 0 < settings.max_model_mb < nearest.mb:
            needed["max_model_mb"] = math.ceil(nearest.mb * 10) / 10
        if not self._is_fast_enough(nearest):
            needed["max_latency_ms"] = math.ceil(nearest.latency_ms / LATENCY_SHARE**2 * 10) / 10
        asked = " and ".join(f"{name}={getattr(settings, name):g}" for name in needed)
        raised = " and ".join(f"{name}={value:g}" for name, value in needed.items())
        remedies = [remedy("Raise the limits to what can be met.", **needed)]  # type: ignore[arg-type]
        if can_search:
            searching = remedy(
                "Search for a model that fits.", model="auto", pretrained=True, initial_weights="none"
            )
            remedies.append(searching)
        room = ", which leaves room for timing noise" if "max_latency_ms" in needed else ""
        raise InputError(
            f"{finding} {asked}. {figures} on {nearest.cpu}. Set {raised}{room}.", remedies=remedies
        )

    def _measured(self, candidate: Candidate, int8: bool) -> Footprint:
        """A candidate keeps its first timing, so that a refusal gives the figure that caused it."""
        measured = footprint_of(self._config(candidate).model_copy(update={"int8_weights": int8}))
        latency = self._latencies.setdefault(str(candidate), measured.latency_ms)
        return measured.model_copy(update={"latency_ms": latency})

    def _is_fast_enough(self, measured: Footprint) -> bool:
        return measured.latency_ms <= LATENCY_SHARE * (self._settings.max_latency_ms or math.inf)

    def _excess(self, measured: Footprint) -> float:
        """How many times the limit that it breaks the most it takes."""
        return max(
            measured.mb / (self._settings.max_model_mb or math.inf),
            measured.latency_ms / (LATENCY_SHARE * self._settings.max_latency_ms or math.inf),
        )

    def _config(self, candidate: Candidate) -> ModelConfig:
        size = candidate.image_size
        config = models.describe(candidate.model, self._classes, size, size, "#ffffff", "squash")
        return models.with_parts(config, candidate.parts)


def _cuts(part: Part) -> Iterator[Part]:
    """The part whole, and then ending at each of its layers."""
    yield part
    for start in range(len(part.layers) if layer_probe.can_be_cut(part) else 0):
        yield part.model_copy(update={"layers": part.layers[start:], "is_whole": False})


def _probe_of(larger: Candidate, parts: Sequence[Part]) -> Candidate:
    names = [short_name(part.model) + ("" if part.is_whole else f" up to {part.layers[0]}") for part in parts]
    return Candidate(
        name=f"layer probe on {' and '.join(names)}",
        kind="layers",
        model=parts[0].model,
        image_size=larger.image_size,
        weights=parts[0].weights,
        licence=larger.licence,
        variant="-".join(names).replace(" ", "-"),
        parts=list(parts),
        sources=[larger.key],
    )
