"""What the functions return. Attributes are the keys that `--json` prints."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from trainer.export.footprint import WithFootprint


class Result(BaseModel):
    """The base of all results. Keys that are not declared are kept, and are attributes too."""

    model_config = ConfigDict(extra="allow", protected_namespaces=(), defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with --json."""
        return self.model_dump(exclude_unset=True)


class ClassMetrics(Result):
    precision: float
    recall: float
    f1: float
    count: int


class Figure(Result):
    """The metric that a run went by."""

    name: str
    value: float | None  # None without examples, and where it is undefined, as AUROC is on one class
    interval: list[float] | None
    higher_is_better: bool
    is_share: bool
    title: str


class Cost(Result):
    total: float
    per_image: float
    constant_answer: str
    constant_total: float


class Slice(Result):
    column: str
    name: str
    count: int
    value: float | None
    interval: list[float] | None
    weak: bool
    champion_value: float | None
    gain: float | None
    fell: bool


class Metrics(Result):
    accuracy: float | None  # None, like the other figures about classes, with task=regression
    accuracy_interval: list[float] | None
    count: int
    top5_accuracy: float | None
    macro_f1: float | None
    log_loss: float | None
    unanswered: int
    per_class: dict[str, ClassMetrics]
    confusion: dict[str, dict[str, int]]
    distinct: int | None = None
    metric: Figure | None = None
    cost: Cost | None = None
    slices: list[Slice] = []
    # These only with several labels, where `accuracy` is the share of images whose labels are all right.
    mean_average_precision: float | None = None
    interval: list[float] | None = None  # of the mean average precision
    micro_f1: float | None = None
    # These only with task=regression.
    mean_error: float | None = None
    rmse: float | None = None
    rank_correlation: float | None = None
    weighted_kappa: float | None = None
    rounded_accuracy: float | None = None
    coverage: float | None = None  # the share of labels inside their interval
    interval_width: float | None = None
    # These only from a custom loop's scorer: the mean of each of its metrics, for the model and for the baseline.
    means: dict[str, float] = {}
    baseline_name: str = ""
    baseline_means: dict[str, float] = {}

    @property
    def headline(self) -> tuple[str, float | None, list[float] | None]:
        """The measure that the gate tests: its name, value and interval."""
        if self.metric and self.metric.title != "mean average precision":
            title = self.metric.title  # a scorer's own name stays as it is
            return (
                title if self.means else title[0].upper() + title[1:],
                self.metric.value,
                self.metric.interval,
            )
        if self.mean_average_precision is None or self.interval is None:
            return "Accuracy", self.accuracy or 0.0, self.accuracy_interval or [0.0, 1.0]
        return "mAP", self.mean_average_precision, self.interval


class RejectedFile(Result):
    path: str
    reason: str


class SplitSample(Result):
    images: int
    random: int
    added: int


class Sample(Result):
    """The part of a large dataset that the figures come from."""

    summary: str
    train: SplitSample
    validation: SplitSample
    test: SplitSample
    stored_copies: bool


class Evaluation(Metrics, WithFootprint):
    model: str
    sample: Sample | None = None
    source: str = ""
    rejected: list[RejectedFile]
    warnings: list[str]


class Candidate(Result):
    name: str
    model: str
    image_size: int
    epochs: int
    validation_accuracy: float | None
    cross_validated_accuracy: float | None
    validation_mean_average_precision: float | None = None  # with several labels, in place of the accuracy
    chosen: bool
    note: str

    @property
    def on_validation(self) -> dict[str, float]:
        """Its validation figure, under the name of the run's metric."""
        figures = (
            (name.removeprefix("validation_"), value)
            for name, value in self
            if name.startswith("validation_")
        )
        return {name: value for name, value in figures if value is not None}


class Training(Result):
    steps: int
    resumed_from_step: int
    batch_size: int
    learning_rate: float
    best_epoch: int
    images_per_second: float
    data_wait_fraction: float
    bottleneck: str
    gpu_utilisation: float | None
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int | None
    device: str
    world_size: int
    restarts: int
    hours: float
    gpu_hours: float
    candidates: list[Candidate] = []
    embedded: int = 0
    sample: str = ""


class Epoch(Result):
    epoch: int
    loss: float | None
    validation_loss: float | None
    validation_accuracy: float | None
    validation_count: int


class Trained(Training):
    model: str
    checkpoints: str
    logs: str
    epochs: list[Epoch]


class Leaks(Result):
    count: int
    accuracy_without: float | None


class Trust(Result):
    summary: str
    temperature: float
    calibration_error: float
    target_precision: float
    threshold: float | None
    promised: bool
    answered: float
    precision: float | None


class Deployed(Result):
    endpoint: str
    version: int
    changed: bool
    traffic: dict[str, int]  # percent, by version
    removed: list[int]
    try_out: str
    summary: str
    warnings: list[str]


class Run(Result, WithFootprint):
    """A loop with no scorer gives only `outcome`, `model` and `training`. A trial has `validation` for `metrics`."""

    outcome: str = ""
    model: str = ""
    run_id: str = ""
    finished: str = ""
    version: int | None = None
    champion_version: int | None = None
    champion_model: str | None = None
    reasons: list[str] = []
    warnings: list[str] = []
    source: str = ""
    objection: str = ""
    dataset: str = ""
    report: str = ""
    metrics: Metrics | None = None
    validation: Metrics | None = None
    training: Training | None = None
    candidates: list[Candidate] = []
    new_labels: int = 0  # training images that come from that setting
    data_report: str = ""
    predictions: str = ""
    review: str = ""
    audit: str = ""
    sample: Sample | None = None
    leaks: Leaks | None = None
    calibration: Trust | None = None
    drift: str = ""
    export: str = ""
    incomplete: bool = False
    deployed: Deployed | None = None


class Changing(Result):
    """The result of a command that takes --dry-run. After a dry run, what only the service could say is blank."""

    dry_run: bool = False
    changes: list[str] = []  # what was made or changed, or would be, in sentences


class Submitted(Run, Changing):
    """A run that was started. The fields of its result are filled in only after waiting for it."""

    name: str
    console: str


class Plan(Result):
    summary: str
    source: str = ""
    custom_job: dict[str, Any] = {}  # the request to Vertex AI
    kubernetes_job: dict[str, Any] = {}  # or else the one to the cluster
    settings: dict[str, Any]
    bytes: int
    gpus: int
    likely_hours: float | None  # of training; None where there is nothing to go by
    likely_basis: str  # the rates behind it, and which of them are estimates
    likely_cost: float | None
    max_hours: float
    max_gpu_hours: float
    max_cost: float | None
    warnings: list[str]
    images: int | None = None  # these four are unknown for a custom loop
    class_count: int | None = None
    batch_size: int | None = None
    steps: int | None = None
    unlabelled_images: int | None = None
    candidates: list[dict[str, Any]] = []  # what model=auto would try
    endpoint: str = ""  # what it would rent, in a sentence


class Outlier(Result):
    path: str
    image_id: str
    split: str
    label: str
    score: float


class SuspectLabel(Outlier):
    suggested: str


class ConfusedClasses(Result):
    classes: list[str]
    share: float


class Audit(Result):
    summary: str
    suspect_labels: list[SuspectLabel]
    near_duplicates: list[list[str]]
    outliers: list[Outlier]
    confused_classes: list[ConfusedClasses]
    leaked_test_images: list[str]
    conflicting_images: int = 0
    unjudged_classes: list[str]
    sample: Sample | None = None
    report: str  # the review page
    data_report: str
    dataset: str
    source: str
    warnings: list[str]


class Prepared(Result):
    source: str = ""
    dataset: str
    fingerprint: str
    classes: list[str]
    counts: dict[str, int]
    shards: dict[str, list[str]]
    converted: int
    new_labels: int = 0  # training images that come from that setting
    rejected: list[RejectedFile]
    warnings: list[str]
    report: str


class Ranked(Result):
    label: str
    score: float


class Prediction(Result):
    """`unsure` and `unfamiliar` are None where they cannot be told, as for a model that has no calibration."""

    path: str
    label: str | None = None
    score: float | None = None
    error: str | None
    unsure: bool | None = None
    unfamiliar: bool | None = None
    value: float | None = None  # this and its 90% interval only with task=regression, in place of a label
    low: float | None = None
    high: float | None = None
    top: list[Ranked] | None = None
    labels: list[str] | None = None  # only of a multi-label model
    heatmap: str | None = None  # its PNG, where heat maps were asked for
    # A custom loop's model gives these beside `path` and `error`, for each instance in the file.
    line: int | None = None
    instance: Any = None
    prediction: Any = None


class Predictions(Result):
    predictions: list[Prediction]
    model: str = ""
    version: int | None = None


class VersionComparison(Result):
    """A version and the default of its day, as the gate scored both on the same test examples."""

    version: int  # that default
    metric: str
    is_share: bool
    value: float
    version_value: float
    count: int


class ModelVersion(Result, WithFootprint):
    """A version that no run registered has only the first three fields."""

    version: int
    default: bool
    model: str
    run_id: str = ""
    created: str = ""
    weights_sha256: str = ""
    data: str = ""
    dataset: str = ""
    dataset_fingerprint: str = ""
    code_version: str = ""
    libraries: dict[str, str] = {}
    settings: dict[str, Any] = {}
    accuracy: float | None = None
    mean_average_precision: float | None = None
    metric: Figure | None = None
    test_images: int | None = None
    reasons: list[str] = []
    report: str = ""
    class_counts: dict[str, int] = {}
    best_version: int | None = None
    origin: str = ""  # where a pipeline's own task had the model
    by_hand: bool = False
    comparison: VersionComparison | None = None


class ModelVersions(Result):
    default: int | None
    versions: list[ModelVersion]


class Promotion(Result):
    version: int
    previous: int | None
    deployed: Deployed | None = None


class Removal(Result):
    kind: str
    location: str
    bytes: int


class Cleaned(Result):
    dry_run: bool
    bytes: int
    removed: list[Removal]


class WrittenJob(Result):
    job: str
    command: list[str]
    model: str  # where the replicas will write it


class Compiled(Result):
    template: str
    has_images: bool


class SetUp(Result):
    root: str
    commands: list[str]
    script: str


class Finding(Result):
    status: str
    check: str
    message: str
    outage: bool = False


class Diagnosis(Result):
    problems: int
    findings: list[Finding]


class Published(Changing):
    template: str
    tags: list[str]
    images: dict[str, str]
    package: str | None
    console: str


class ScheduleState(Result):
    name: str
    state: str = ""


class Schedule(ScheduleState):
    cron: str
    resource: str = ""
    next_run: str | None = None
    template: str | None = None
    tag: str | None = None
    tag_moved: bool = False
    console: str = ""


class AppliedSchedule(Schedule, Changing):
    action: str


class Schedules(Result):
    region: str
    schedules: list[Schedule]
