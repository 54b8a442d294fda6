"""Every setting, with its default and its rule."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from trainer.errors import InputError
from trainer.typed_text import canonical, format_names, names_in, suggestion

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=1_000_000_000)]
# A group says what a change of the setting invalidates: see docs/settings.md.
Group = Literal["run", "data", "training", "gate", "machines", "serving"]
# docs/training.md describes each.
CandidateKind = Literal["layers", "linear", "published", "backbone", "student", "ensemble"]
ALL_KINDS = get_args(CandidateKind)
KINDS_OF_WORDS = {"auto": ALL_KINDS, "timm": ("linear", "published", "backbone", "student")}

CENTRE_CROP_FRACTION = 0.875
MACHINE_TYPE = r"[a-z][a-z0-9]*(-[a-z0-9]+)+"
SPLIT_LISTS = ("train_list", "validation_list", "test_list")
_MAY_BE_NONE = (
    *("initial_weights", "code", "entry_point", "retire_classes", "split_column", "group_column"),
    *("label_column", "unlabelled", "new_labels", "costs", "slices", "scorer", "predictor"),
    *("label_pattern", "group_pattern", "exclude", "class_names", "corrections", "endpoint", *SPLIT_LISTS),
)
_OF_READING = ("encoding", "blank_labels", "minus_one", "similar_classes")
_LOWER_CASE = ("hardware", "class_weights", "precision", "fit", "alpha", "endpoint_machine", *_OF_READING)


def _setting(group: Group, default: Any, description: str, **rules: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **rules)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), coerce_numbers_to_str=True
    )

    model_name: str = _setting(
        "run",
        "image-classifier",
        "The model's id in the registry and its folder under the root: up to 63 lower-case letters, digits, "
        "'-' or '_', starting with a letter.",
        pattern=r"^[a-z][a-z0-9_-]{0,62}$",
    )
    force: bool = _setting("run", False, "Train again even when data, settings and code are unchanged.")
    trial: bool = _setting(
        "run",
        False,
        "Try settings: score on the validation split, and leave the test split and the registry.",
    )

    task: Literal["auto", "single_label", "multi_label", "regression"] = _setting(
        "data",
        "auto",
        "single_label, multi_label for any number of labels, or regression for a number. auto: the champion's, "
        "else the data's.",
    )
    validation_fraction: float = _setting(
        "data", 0.1, "Share of new images that go to validation; above 0, at most 0.4.", gt=0, le=0.4
    )
    test_fraction: float = _setting(
        "data", 0.1, "Share of new images that go to the test split; above 0, at most 0.4.", gt=0, le=0.4
    )
    max_reject_fraction: float = _setting(
        "data", 0.05, "The run stops when a larger share of the images is unreadable; 0 to 1.", ge=0, le=1
    )
    stored_size: Annotated[int, Field(ge=16, le=4096)] | Auto = _setting(
        "data",
        "auto",
        "Shorter side of the stored images, 16 to 4096. auto: 256, or more if image_size needs it.",
    )
    background: str = _setting(
        "data", "#ffffff", "Colour behind transparent pixels, as #rrggbb.", pattern=r"^#[0-9a-fA-F]{6}$"
    )
    alpha: Literal["auto", "transparency", "ignore"] = _setting(
        "data",
        "auto",
        "A fourth band is transparency, or a measurement to ignore. auto: transparency, but the run stops if in doubt.",
    )
    value_range: str = _setting(
        "data",
        "auto",
        "The values that become black and white in images of over 8 bits, such as 0:4095. auto: from the images.",
    )
    path_column: str = _setting(
        "data", "auto", "The label table's column of file names: its name, or its number from 1."
    )
    label_column: str = _setting(
        "data",
        "auto",
        "The label table's column of classes: its name or number, or several of 0 and 1. none: the folders give them.",
    )
    split_column: str = _setting("data", "auto", "The label table's column of splits, or none.")
    group_column: str = _setting(
        "data", "auto", "The label table's column of groups (a patient, a video) kept in one split, or none."
    )
    group_pattern: str = _setting(
        "data",
        "auto",
        "A regular expression whose first group in brackets is the group, such as ^(p[0-9]+)_ for p12_left.jpg, or "
        "none. It is sought in the file's name, or in its path if it holds a slash.",
    )
    blank_labels: Literal["auto", "absent", "unlabelled"] = _setting(
        "data",
        "auto",
        "A blank row of a multi-label table: absent (it has none of the labels) or unlabelled (it is left out, as "
        "is a NaN among numbers).",
    )
    minus_one: Literal["auto", "absent", "present", "unlabelled", "class"] = _setting(
        "data",
        "auto",
        "A label of -1: absent or present in columns of 0 and 1, unlabelled (the image is left out), or class.",
    )
    similar_classes: Literal["auto", "merge", "keep"] = _setting(
        "data", "auto", "Class names such as cat, CAT and cat. with a dot: merge them, or keep them apart."
    )
    sheet: str = _setting("data", "auto", "The workbook's sheet that holds the labels.")
    encoding: str = _setting(
        "data",
        "utf-8",
        "The encoding of label tables and lists that have no byte-order mark, such as windows-1252 or shift_jis.",
    )
    label_pattern: str = _setting(
        "data",
        "none",
        "A regular expression whose first group in brackets is the class, such as ^([a-z]+)[.] for cat.0.jpg. "
        "It is sought in the file's name, or in its path if it holds a slash.",
    )
    exclude: str = _setting(
        "data", "none", "Files and folders to leave out, with commas between them, such as *_mask.png,drafts."
    )
    class_names: str = _setting("data", "auto", "The file that names numbered classes, or none.")
    train_list: str = _setting("data", "auto", "The file that lists the images to train on, or none.")
    validation_list: str = _setting("data", "auto", "The file that lists the validation images, or none.")
    test_list: str = _setting("data", "auto", "The file that lists the test images, or none.")
    corrections: str = _setting(
        "data",
        "none",
        "The review page's CSV of images to keep, relabel or drop. Decisions last; none, when typed, withdraws all.",
    )
    new_labels: str = _setting(
        "data",
        "none",
        "The labelling page's CSV, or a table of path and label. Its images join train, and stay in later runs.",
    )
    image_feature: str = _setting("data", "auto", "The feature of source TFRecords that holds the image.")
    label_feature: str = _setting("data", "auto", "The feature of source TFRecords that holds the class.")

    model: str = _setting(
        "training",
        "auto",
        "auto tries a few and keeps the best. Or a timm model name, or package.module:function for your own.",
        pattern=r"^[\w.-]+(:\w+)?$",
    )
    embedding_model: str = _setting(
        "training",
        "facebook/dinov2-small",
        "The frozen backbone of model=auto: a timm name, or a DINOv2 or timm model on Hugging Face or in a folder.",
    )
    candidates: str = _setting(
        "training",
        "auto",
        "What model=auto may choose: auto, timm (all that plain timm loads), or some of layers, linear, published, "
        "backbone, student and ensemble, with commas between them.",
    )
    max_model_mb: float = _setting(
        "training", 0.0, "The largest exported ONNX file, in millions of bytes; 0 is no limit.", ge=0
    )
    max_latency_ms: float = _setting(
        "training",
        0.0,
        "The most milliseconds for one image in ONNX Runtime, on one thread of the pipeline's CPU; 0 is no limit.",
        ge=0,
    )
    unlabelled: str = _setting(
        "training", "none", "A folder of images without labels, which the best model labels for a small one."
    )
    metric: str = _setting(
        "training",
        "auto",
        "What chooses the epoch and the model, and what the gate tests, such as balanced_accuracy, macro_f1, auroc, "
        "average_precision or recall_at_precision:0.9. auto: cost if there are costs, else the task's usual one.",
        pattern=r"^[\w@]+(:(0?\.\d*[1-9]\d*|1(\.0*)?))?$",
    )
    positive_class: str = _setting(
        "training",
        "auto",
        "The class that auroc, average_precision and recall_at_precision look for. auto: the rarer of two, else all.",
    )
    costs: str = _setting(
        "training", "none", "A table of label,predicted,cost. A mistake that it does not list costs 1."
    )
    pretrained: bool = _setting("training", True, "Start from the timm model's published weights.")
    initial_weights: str = _setting(
        "training", "none", "A safetensors or state-dict file to start from, in place of published weights."
    )
    warm_start: bool = _setting("training", False, "Start from the champion's weights when there is one.")
    code: str = _setting(
        "training", "none", "The package folder, .py file or zip that holds your own model or entry point."
    )
    entry_point: str = _setting(
        "training",
        "none",
        "Your own training loop, as package.module:function (the custom-loop template only).",
        pattern=r"^(none|[\w.]+:\w+)$",
    )
    predictor: str = _setting(
        "training",
        "none",
        "The function that answers predict and serve for your own loop's model, as package.module:function.",
        pattern=r"^(none|[\w.]+:\w+)$",
    )
    image_size: int = _setting(
        "training", 224, "Side of the square that the model sees, 16 to 2048 pixels.", ge=16, le=2048
    )
    fit: Literal["auto", "crop", "pad", "squash"] = _setting(
        "training",
        "auto",
        "How an image becomes a square: crop, pad or squash. auto: squash, which keeps all of it.",
    )
    epochs: int = _setting("training", 10, "Passes over the training images, 1 to 100,000.", ge=1, le=100_000)
    progressive: bool = _setting(
        "training", True, "Train on smaller images for the first two thirds of the epochs, which is faster."
    )
    patience: int = _setting(
        "training", 0, "Stop after this many epochs without a better validation result; 0 is off.", ge=0
    )
    freeze: float = _setting(
        "training",
        0.0,
        "Share of the layers, from the input up, that stay as they are; 0 to 1 (all but the head).",
        ge=0,
        le=1,
    )
    batch_size: Count | Auto = _setting(
        "training",
        "auto",
        "Images in a step, over all devices together. auto: from the data and the hardware.",
    )
    learning_rate: Annotated[float, Field(gt=0)] | Auto = _setting(
        "training", "auto", "AdamW's peak rate, above 0. auto: from the model and the batch size."
    )
    weight_decay: float = _setting("training", 0.01, "AdamW's weight decay, 0 to 1.", ge=0, le=1)
    label_smoothing: float = _setting("training", 0.1, "Label smoothing, from 0 to below 1.", ge=0, lt=1)
    augment: Literal["auto", "photo", "any_way_up", "text", "none"] = _setting(
        "training",
        "auto",
        "auto: the whole image, shrunk and moved a little. photo: crops and mirroring. any_way_up: also quarter "
        "turns. text: slight crops and no mirroring. Or none.",
    )
    min_crop_area: Annotated[float, Field(gt=0, le=1)] | Auto = _setting(
        "training",
        "auto",
        "Smallest share of an image that a random crop keeps; above 0, at most 1. auto: as augment says.",
    )
    flip: bool | Auto = _setting(
        "training", "auto", "Mirror half of the training images: true, false, or auto for as augment says."
    )
    mixup: float = _setting("training", 0.0, "Mixup's alpha, 0 to 10; 0 is off.", ge=0, le=10)
    class_weights: Literal["auto", "none", "balanced"] = _setting(
        "training",
        "auto",
        "balanced makes every class count equally in the loss. auto: half-way, if some are rare. Or none.",
    )
    precision: Literal["auto", "fp32"] = _setting(
        "training", "auto", "auto: bf16 where the GPU, TPU or CPU has it, and fp16 on older GPUs. Or fp32."
    )
    seed: int = _setting(
        "training", 0, "Seeds sample order, augmentation and new weights; 0 to 2^31 - 1.", ge=0, lt=2**31
    )

    scorer: str = _setting(
        "gate",
        "none",
        "The function that scores your own loop's model for the gate and the registry, as package.module:function.",
        pattern=r"^(none|[\w.]+:\w+)$",
    )
    min_accuracy: float = _setting(
        "gate",
        0.0,
        "A model with a lower test accuracy (with several labels: mean average precision) is never promoted; 0 to 1.",
        ge=0,
        le=1,
    )
    confidence: float = _setting(
        "gate",
        0.95,
        "How sure the gate must be that a model beats the champion, and a constant answer; 0.5 (any measured gain) "
        "to below 1.",
        ge=0.5,
        lt=1,
    )
    max_class_drop: float = _setting(
        "gate",
        0.05,
        "How far any one class's recall, or a slice, may fall against the champion; 0 to 1 (no such checks).",
        ge=0,
        le=1,
    )
    retire_classes: str = _setting(
        "gate", "none", "Classes of the champion's that a new model may lack, with commas between them."
    )
    refresh_margin: Annotated[float, Field(ge=0, le=0.2)] | Auto = _setting(
        "gate",
        "auto",
        "When a model on new data passes without being clearly better. auto: when it is not behind the champion, "
        "and beats the best version so far. Up to 0.2: when it is not behind, and is surely within this much "
        "accuracy of both. 0: never.",
    )

    slices: str = _setting(
        "gate",
        "none",
        "Columns of the label table, or folder, size or brightness, with commas between them. Each value is scored, "
        "and may not clearly fall by more than max_class_drop.",
    )
    target_precision: float = _setting(
        "gate",
        0.95,
        "How often a prediction that is not marked unsure should be right; 0 (none is marked) to below 1.",
        ge=0,
        lt=1,
    )

    hardware: str = _setting(
        "machines",
        "t4x1",
        "One replica's machine: cpu, t4x1, l4x1, v100x4, a100x8, h100x8 and so on, or a machine type.",
    )
    replicas: int = _setting("machines", 1, "Machines that train together, 1 to 256.", ge=1, le=256)
    strategy: Literal["standard", "spot", "flex_start"] = _setting(
        "machines", "standard", "How machines are rented: standard, spot or flex_start."
    )
    max_hours: float = _setting(
        "machines",
        6.0,
        "Training stops after this many hours, counted over all attempts; above 0, at most 160.",
        gt=0,
        le=160,
    )
    price_per_hour: float = _setting(
        "machines", 0.0, "What you pay for one replica for an hour, for plan's estimate; 0 shows none.", ge=0
    )
    processes_per_replica: Annotated[int, Field(ge=1, le=64)] | Auto = _setting(
        "machines", "auto", "Training processes on each machine, 1 to 64. auto: one for each GPU, or one."
    )
    device_batch_size: Count | Auto = _setting(
        "machines", "auto", "Most images in one forward pass; larger batches accumulate. auto: what fits."
    )
    workers: Annotated[int, Field(ge=0, le=256)] | Auto = _setting(
        "machines",
        "auto",
        "Loader processes for each device, 0 to 256, and the most cores that prepare uses. "
        "auto: from the CPU limit.",
    )
    cache: bool | Auto = _setting(
        "machines", "auto", "Keep decoded images in memory: true, false, or auto for when they fit."
    )
    disk_cache_gb: Annotated[float, Field(gt=0, le=1_000_000)] | Auto = _setting(
        "machines",
        "auto",
        "GB of each training machine's disk for a bucket's shards. A larger dataset is streamed. auto: from the disk.",
    )
    prepare_workers: Annotated[int, Field(ge=1, le=256)] | Auto = _setting(
        "machines", "auto", "Machines that convert new images, 1 to 256. auto: from their number and size."
    )
    compile: bool | Auto = _setting(
        "machines", "auto", "Use torch.compile: true, false, or auto for when it repays its time on a GPU."
    )
    checkpoint_every_seconds: float = _setting(
        "machines", 120.0, "Seconds between checkpoints; above 0.", gt=0
    )
    checkpoint_every_steps: int = _setting(
        "machines", 0, "Also write a checkpoint every so many steps; 0 goes by time alone.", ge=0
    )
    stall_seconds: float = _setting(
        "machines", 900.0, "Workers that make no progress for this long are restarted; at least 5.", ge=5
    )
    join_seconds: float = _setting(
        "machines", 1800.0, "How long a replica waits for the others to start; at least 5.", ge=5
    )
    profile: bool = _setting("machines", False, "Write a profiler trace of a few steps beside the logs.")
    debug: bool = _setting("machines", False, "Turn on Vertex's shell, and hold a failed replica for a look.")
    debug_hold_minutes: float = _setting(
        "machines", 30.0, "How long debug holds a failed replica, which is billed; 0 to 240.", ge=0, le=240
    )

    endpoint: str = _setting(
        "serving",
        "none",
        "The id of a Vertex AI endpoint that follows the default version, and is billed all day: up to 63 "
        "lower-case letters, digits or '-', starting with a letter; or an existing endpoint's number.",
        pattern=r"^([a-z]([a-z0-9-]{0,61}[a-z0-9])?|[1-9][0-9]{0,18})$",
    )
    endpoint_traffic: int = _setting(
        "serving",
        100,
        "Percent of requests for a new version, 1 to 100. The one before keeps the rest.",
        ge=1,
        le=100,
    )
    endpoint_machine: str = _setting(
        "serving",
        "auto",
        "The endpoint's machine type. auto: as now, or n1-standard-4 (n2-standard-4 in me-west1).",
        pattern=f"^(auto|{MACHINE_TYPE})$",
    )
    endpoint_replicas: Annotated[int, Field(ge=1, le=1000)] | Auto = _setting(
        "serving", "auto", "Machines that always serve a version, 1 to 1,000. auto: as now, or one."
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_any_letter_case(cls, values: Any) -> Any:
        tidied = dict(values)
        for name, value in values.items():
            if name in ("retire_classes", "exclude", "candidates", "slices") and isinstance(
                value, list | tuple
            ):
                tidied[name] = format_names(map(str, value))
            if not isinstance(value, str):
                continue
            word = value.lower()
            if name in _MAY_BE_NONE and word == "none":
                tidied[name] = word
            elif name == "retire_classes":
                continue  # a class may be called Auto
            elif word == "auto" or name in _LOWER_CASE:
                tidied[name] = word
            elif name == "freeze" and word in ("true", "backbone", "false", "none"):
                tidied[name] = float(word in ("true", "backbone"))
            elif name == "metric":
                tidied[name] = re.sub(r"[\s-]+", "_", word)
            elif name in ("strategy", "augment", "task"):
                tidied[name] = word.replace("-", "_")
        return tidied

    @field_validator("label_pattern")
    @classmethod
    def _has_a_group(cls, pattern: str) -> str:
        try:
            if pattern == "none" or re.compile(pattern).groups:
                return pattern
        except (re.error, OverflowError):
            pass
        raise ValueError("not a regular expression with a group")

    @field_validator("candidates")
    @classmethod
    def _names_kinds(cls, text: str) -> str:
        words = sorted({word.strip() for word in text.lower().split(",")} - {""})
        if not words or set(words) - {*ALL_KINDS, *KINDS_OF_WORDS}:
            raise ValueError("not kinds of candidate")
        return ",".join(words)

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("not a text encoding") from None
        return encoding

    @field_validator("value_range")
    @classmethod
    def _is_a_range(cls, text: str) -> str:
        if text != "auto":
            black, white = map(float, text.split(":"))
            if not -1e30 < black < white < 1e30:
                raise ValueError("not two rising numbers")
        return text

    @property
    def typed_range(self) -> tuple[float, float] | None:
        """`value_range` as numbers, or None for auto."""
        black, _, white = self.value_range.partition(":")
        return (float(black), float(white)) if white else None

    @property
    def shorter_side(self) -> int:
        """The shorter side of the stored images in pixels: `stored_size`, or what its auto means."""
        if self.stored_size != "auto":
            return self.stored_size
        return max(256, round(self.image_size / CENTRE_CROP_FRACTION))

    def allows(self, kind: CandidateKind) -> bool:
        return any(kind in KINDS_OF_WORDS.get(word, (word,)) for word in self.candidates.split(","))

    def retires(self, class_name: str) -> bool:
        return class_name in names_in(self.retire_classes)

    def of_groups(self, *groups: Group) -> dict[str, Any]:
        """The values that go into a key. Those left out count through the images' fingerprints or conversion."""
        unused = {name for name in ("scorer", "predictor") if getattr(self, name) == "none"}
        values = self.model_dump(
            exclude={
                *_OF_READING,
                "group_pattern",
                "value_range",
                "unlabelled",
                "new_labels",
                "costs",
                *unused,
            }
        )
        return {name: value for name, value in values.items() if group_of(name) in groups}


def group_of(name: str) -> str:
    extra = Settings.model_fields[name].json_schema_extra
    assert isinstance(extra, dict)
    return str(extra["group"])


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Checks raw settings, such as {"epochs": "5"}. A blank value means the default."""
    given = {}
    for name, value in values.items():
        name = canonical(name)
        if name not in Settings.model_fields:
            hint = suggestion(name, Settings.model_fields)
            raise InputError(f"Unknown setting '{name}'.{hint}")
        if isinstance(value, str):
            value = value.strip()
        if value is not None and value != "":
            given[name] = value
    try:
        return Settings(**given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        rule = Settings.model_fields[name].description
        expected = " Use true or false." if Settings.model_fields[name].annotation is bool else ""
        raise InputError(f"Setting {name} cannot be {given[name]!r}. {name}: {rule}{expected}") from None


def digest(*parts: Any) -> str:
    """A stable hash of JSON values, as 16 hexadecimal digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
