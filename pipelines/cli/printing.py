"""Results in words, for the commands that print alike."""

from pipelines.api.results import Deployed, Metrics, Run, Training
from trainer.export.footprint import WithFootprint

WEAK_SLICES = 5
PREFIXES = {"accuracy": "", "mean_average_precision": "mAP "}


def run_summary(run: Run) -> str:
    headline = (run.outcome or "finished").capitalize()
    if run.version and run.outcome != "trial":
        headline += f": version {run.version} {'is' if run.outcome == 'promoted' else 'stays'} the default"
    lines = [f"\n{headline}.", *run.reasons, *places(data=run.source)]
    lines += [f"          {line}" for line in new_labels(run.new_labels)]
    if run.data_report:
        lines.append(f"          Its report is {run.data_report}")
    lines += [*places(findings=run.audit, review=run.review), *accuracy(run), *size(run)]
    lines += places(scores=run.calibration.summary if run.calibration else "", drift=run.drift)
    if run.training and run.outcome != "unchanged":
        lines += [*candidates(run.training), *speed(run.training)]
    champion = run.champion_model if run.champion_model != run.model else None
    return "\n".join(
        lines
        + places(model=run.model, export=run.export, report=run.report, champion=champion, run=run.run_id)
        + deployed(run.deployed)
    )


def new_labels(count: int) -> list[str]:
    return [f"{count:,} training image(s) come from new labels."] if count else []


def dry_run(changes: list[str]) -> str:
    if not changes:
        return "Dry run: nothing would change."
    return "\n".join(["Dry run: nothing was changed. It would:", *(f"  {change}" for change in changes)])


def deployed(result: Deployed | None) -> list[str]:
    return places(endpoint=result.summary, tried=result.try_out, name=result.endpoint) if result else []


def accuracy(run: Run) -> list[str]:
    metrics, split = (run.metrics, "test") if run.metrics else (run.validation, "validation")
    if metrics is None:
        return []
    name, value, interval = metrics.headline
    examples, form = ("examples", "{:.4g}") if metrics.means else ("images", "{:.3f}")
    figure = f"{'undefined' if value is None else form.format(value)} on {metrics.count:,} {split} {examples}"
    if interval:
        figure += f" (95%: {' to '.join(map(form.format, interval))})"
    lines = [f"{name:<9} {figure if metrics.count else 'unknown'}", *costs_and_slices(metrics)]
    for other, mean in metrics.means.items():
        baseline = metrics.baseline_means.get(other)
        against = "" if baseline is None else f", against {baseline:.4g} for {metrics.baseline_name}"
        if other == name:
            lines[0] += against
        else:
            lines.append(f"          {other} {mean:.4g}{against}")
    if run.sample and (of := getattr(run.sample, split)).random < of.images:
        lines.append(f"          They are a fixed random sample of {of.images:,} {split} images")
    if run.leaks and run.leaks.count:
        lines.append(f"          {run.leaks.count:,} {split} image(s) have a copy in train, and do not count")
    return lines


def costs_and_slices(metrics: Metrics) -> list[str]:
    lines = []
    if metrics.coverage is not None:
        width = f"{metrics.interval_width:.3g} wide on average"
        lines.append(f"Interval  holds {metrics.coverage:.1%} of the labels, and is {width}")
    if cost := metrics.cost:
        constant = f"{cost.constant_total:,.6g} for always answering {cost.constant_answer!r}"
        lines.append(f"Cost      {cost.total:,.6g} in all, against {constant}")
    for weak in [item for item in metrics.slices if item.weak][:WEAK_SLICES]:
        figure = "" if weak.value is None else f"{weak.value:.3f} on "
        lines.append(f"Weak      {weak.column} = {weak.name!r}: {figure}{weak.count:,} images")
    return lines


def size(result: WithFootprint) -> list[str]:
    return places(size=result.footprint.summary) if result.footprint else []


def candidates(training: Training) -> list[str]:
    lines = []
    for tried in training.candidates:
        figure = "".join(
            f": {PREFIXES.get(name, f'{name} ')}{value:.3f} on validation"
            for name, value in tried.on_validation.items()
        )
        lines.append(
            f"{'Chosen' if tried.chosen else 'Other':<10}{tried.name}{figure}. {tried.note}".rstrip()
        )
    return lines


def speed(training: Training) -> list[str]:
    if not training.images_per_second:
        return []
    line = f"Speed     {training.images_per_second:,.0f} images/s"
    line += f", peak memory {training.peak_memory_bytes / 2**30:.1f} GiB a process"
    if training.gpu_utilisation is not None:
        line += f", GPU {training.gpu_utilisation:.0%} busy"
    return [line, f"          {training.bottleneck}"]


def places(**locations: str | None) -> list[str]:
    return [f"{name.capitalize():<10}{location}" for name, location in locations.items() if location]
