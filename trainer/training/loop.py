"""Trains an image classifier on a prepared dataset."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from trainer import storage
from trainer.data.dataset import TRAINING_SPLITS, Dataset
from trainer.data.groups import counted_rows
from trainer.data.loader import Batch, Loader, Request
from trainer.data.order import SampleOrder, share
from trainer.data.sampling import validation_note
from trainer.data.streaming import refuse_small_cache, window_for
from trainer.data.window import Window
from trainer.errors import DivergedError
from trainer.host import machine, progress
from trainer.networks import models
from trainer.networks.weights import load_starting_weights
from trainer.session import Session
from trainer.session.checkpoints import diverged
from trainer.tasks.metric import Metric
from trainer.tasks.objective import Loss, Objective
from trainer.training.curves import Curves
from trainer.training.history import History
from trainer.training.learner import Learner
from trainer.training.meter import Meter
from trainer.training.recipe import (
    RECIPE_FILE,
    Recipe,
    augmentation_for,
    batch_size_for,
    learning_rate_for,
    refuse_idle_devices,
)
from trainer.workspace import model_folder
from trainer.workspace.model_folder import Epoch, ModelConfig, ModelFolder, Preprocessing

MAX_LOADER_WORKERS = 16


class LossDiverged(DivergedError):
    """Raised on every rank at the same step, unlike the fault that a checkpoint's writer finds."""


class Lessons(NamedTuple):
    """What a student learns from, in place of the job's dataset and its task's loss."""

    images: Dataset  # its train split may have more images
    loss: Loss  # it is given their rows, and not their labels


def train(
    session: Session,
    give_up: Callable[[list[float]], bool] | None = None,
    near: np.ndarray | None = None,
    files: Mapping[str, bytes] | None = None,
    lessons: Lessons | None = None,
) -> None:
    """`give_up` is asked after each epoch whether the rest are worth their time. It gets each epoch's merit.

    `near` holds the pairs of images that embeddings show to be copies. `files` join the model's own.
    """
    job, settings = session.job, session.settings
    dataset = session.dataset()
    config, objective = described(session, dataset), objective_for(session, dataset, session.device)
    rules = config.preprocessing
    code = storage.read_bytes(job.code) if job.code else None
    network = models.build(config, code)
    load_starting_weights(network, config, job)
    models.add_prior(network, objective.prior, is_new=not (job.weights or job.champion))

    images = lessons.images if lessons else dataset
    recipe = _recipe(session, images, network)
    order = SampleOrder(images.count("train"), recipe.batch_size, settings.seed)
    total = settings.epochs * order.steps_per_epoch
    rank_batch = math.ceil(recipe.batch_size / session.world_size)
    loader = session.enter_context(loader_for(session, images, rank_batch, rules))
    rows = loader.rows("validation")[counted_rows(dataset, "validation", near)]
    rows = loader.in_storage_order(rows) if recipe.window else rows
    validation = list(loader.shown(share(rows, session.rank, session.world_size), rules))

    learner = Learner(session, network, config, recipe, objective, total, lessons.loss if lessons else None)
    history = History(session.device, objective.metric, skips_overflows=learner.scaler.is_enabled())
    start = session.restore(
        network=network, optimizer=learner.optimizer, scaler=learner.scaler, history=history
    )
    session.say(
        f"Training {settings.model} on {order.count:,} images: {total:,} steps of {recipe.batch_size} "
        f"at a peak rate of {recipe.learning_rate:.2g}, on {session.world_size} x {session.accelerator.name}"
    )
    if recipe.window:
        session.say(
            f"Shuffling within a window of {recipe.window.images(recipe.batch_size):,} images, in blocks of "
            f"{recipe.window.block_images:,}, to stream a dataset of {images.size / 1e9:.3g} GB"
        )

    if (early_size := learner.image_size_at(start)) != rules.image_size:
        session.say(f"Starting at {early_size} px, and ending at {rules.image_size} px")
    learner.get_ready(start)
    requests = _requests(
        session,
        loader,
        order,
        recipe.window,
        validation,
        range(start, total),
        rules.fit,
        learner.image_size_at,
        gives_rows=lessons is not None,
    )
    batches = loader.read(requests)
    meter = Meter(session, recipe.batch_size)
    curves = Curves(session.logs if session.rank == 0 else None, start)
    session.callback(curves.close)

    def is_over() -> bool:
        """Reads only the history, so that a resumed run stops where an unbroken one would."""
        if not history.epochs or history.best.validation_accuracy is None:
            return False
        has_stalled = 0 < settings.patience <= len(history.epochs) - history.best.epoch
        merits = [objective.metric.merit(epoch.validation_accuracy or 0.0) for epoch in history.epochs]
        return has_stalled or bool(give_up and give_up(merits))

    with progress.bar("Training", total, start, shown=session.rank == 0) as advance:
        note = ""
        for step in session.steps(total, until=is_over):
            history.add(learner.learn(step, *meter.next_batch(batches)))
            epochs_done, steps_into_epoch = divmod(step + 1, order.steps_per_epoch)

            if steps_into_epoch % session.accelerator.steps_between_reads == 0:
                session.accelerator.end_step()
                loss = history.mean_loss(steps_into_epoch or order.steps_per_epoch)
                if not math.isfinite(loss):
                    raise LossDiverged(str(diverged(step + 1)))
                meter.sample_utilisation()
                curves.add(step + 1, {"train/loss": loss, "train/images_per_second": meter.images_per_second})
                note = f"loss {loss:.3f}, {meter.images_per_second:,.0f} images/s"
            advance(note=note)

            if steps_into_epoch == 0:
                with meter.paused():
                    epoch = Epoch(epoch=epochs_done, loss=loss)
                    _validate(session, learner, itertools.islice(batches, len(validation)), epoch)
                    history.end_epoch(epoch, network if session.rank == 0 else None)
                    _report(session, curves, step + 1, epoch, objective.metric)

    speed = meter.summary()
    curves.close()
    session.export(
        history.best_weights,
        {**model_files(session, config, images, code), **(files or {})} if session.rank == 0 else None,
        **recipe.model_dump(exclude={"window"}),
        **speed,
        epochs=history.epochs,
        best_epoch=history.best.epoch,
        sample=validation_note(dataset),
    )


def described(session: Session, dataset: Dataset) -> ModelConfig:
    class_counts = dataset.labels("train").counts(len(dataset.classes))
    config = models.with_parts(models.describe_for(session.settings, dataset), session.job.parts)
    config.scale = dataset.task.scale_of(dataset.targets("train"))
    config.untrained_classes = np.flatnonzero(class_counts == 0).tolist()
    if licence := session.job.licence:
        config.weights_licence = config.pretrained_cfg["license"] = licence
    return config


def objective_for(session: Session, dataset: Dataset, device: torch.device) -> Objective:
    metric = dataset.metric(session.settings, session.job.cost_table)
    return dataset.task.objective(dataset.targets("train"), session.settings, device, metric)


def loader_for(session: Session, dataset: Dataset, batch_size: int, rules: Preprocessing) -> Loader:
    cache = session.scratch.cache or session.settings.cache is True
    size, workers = rules.image_size, _loader_workers(session)
    return Loader(dataset, TRAINING_SPLITS, batch_size, size, workers, cache, on_wait=session.heartbeat)


def _recipe(session: Session, dataset: Dataset, network: nn.Module) -> Recipe:
    job, settings = session.job, session.settings
    location = storage.join(job.checkpoints, RECIPE_FILE)
    cache_bytes = int(min(session.gather(dataset.cache_bytes)))
    if session.rank == 0 and not storage.exists(location):
        batch_size = batch_size_for(settings, dataset.count("train"), session.world_size, job.accelerator)
        refuse_idle_devices(batch_size, session.world_size)
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
        rate = learning_rate_for(
            settings, batch_size, bool(job.weights or job.champion), has_batch_norm, job.from_linear_head
        )
        window = window_for(dataset, batch_size, cache_bytes)
        Recipe(batch_size=batch_size, learning_rate=rate, window=window).save_once(location)
    session.barrier()
    recipe = Recipe.load(location)
    refuse_idle_devices(recipe.batch_size, session.world_size)
    replicas = session.world_size // machine.ranks_in_replica()
    refuse_small_cache(dataset, recipe.window, recipe.batch_size, cache_bytes, session.world_size, replicas)
    return recipe


def _loader_workers(session: Session) -> int:
    if session.settings.workers != "auto":
        return session.settings.workers
    if session.job.accelerator == "cpu":  # there the model needs the cores, and is far slower than one loader
        return 1
    return min(MAX_LOADER_WORKERS, max(1, session.cpus - 1))


def _requests(
    session: Session,
    loader: Loader,
    order: SampleOrder,
    window: Window | None,
    validation: list[Request],
    steps: range,
    fit: str,
    size_at: Callable[[int], int],
    gives_rows: bool,
) -> Iterator[Request]:
    """Training and validation as one stream, so that the loader works ahead across each boundary."""
    how = augmentation_for(session.settings)
    shares = loader.shuffled(order, window, steps, how, fit, session.rank, session.world_size)
    for step, request in zip(steps, shares, strict=True):
        yield request._replace(size=size_at(step), gives_rows=gives_rows)
        if (step + 1) % order.steps_per_epoch == 0:
            yield from validation


def _validate(session: Session, learner: Learner, batches: Iterator[Batch], epoch: Epoch) -> None:
    if session.rank == 0:
        print(f"Validating epoch {epoch.epoch}", flush=True)
    if session.world_size > 1:  # every rank must score the BatchNorm statistics that get saved
        for buffer in learner.network.buffers():
            dist.broadcast(buffer, 0)
    learner.network.eval()
    totals, count = learner.objective.blank_tally(), 0
    for images, labels in batches:
        totals += learner.score(images, labels)
        count += len(labels)
        session.accelerator.end_step()
        session.heartbeat()
    learner.train()
    totals, epoch.validation_count = session.sum_tensor(totals), int(session.sum(count)[0])
    if epoch.validation_count:
        epoch.validation_accuracy, loss = learner.objective.figures(totals, epoch.validation_count)
        epoch.validation_loss = loss if math.isfinite(loss) else None


def _report(session: Session, curves: Curves, step: int, epoch: Epoch, metric: Metric) -> None:
    text = f"Epoch {epoch.epoch}/{session.settings.epochs}: loss {epoch.loss:.3f}"
    if epoch.validation_accuracy is not None:
        text += f", validation {metric.title} {epoch.validation_accuracy:.3f}"
    scalars = {
        f"validation/{metric.key}": epoch.validation_accuracy,
        "validation/loss": epoch.validation_loss,
    }
    curves.add(step, {tag: value for tag, value in scalars.items() if value is not None})
    session.say(text)


def model_files(
    session: Session, config: ModelConfig, dataset: Dataset, code: bytes | None
) -> dict[str, bytes]:
    trained, validated = ([dataset.index(split)["image_id"]] for split in TRAINING_SPLITS)
    if session.job.champion:
        ancestor = ModelFolder.open(session.job.champion)
        trained.append(ancestor.trained_on())
        validated.append(ancestor.validated_on())
    files = {
        model_folder.CONFIG: config.to_bytes(),
        model_folder.TRAINED_ON: np.unique(np.concatenate(trained)).tobytes(),
        model_folder.VALIDATED_ON: np.unique(np.concatenate(validated)).tobytes(),
    }
    return files | ({model_folder.CODE: code} if code else {})
