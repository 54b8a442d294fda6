"""Trains a named model, or a search's candidate. A named model's backbone first embeds the images, for the audit."""

import functools

import torch

from trainer.data.sampling import sample_of
from trainer.embeddings import SPACE, EmbeddingSpec
from trainer.session import Session
from trainer.trainers import near_copies
from trainer.trainers.embedding import embed
from trainer.trainers.search_rules import is_hopeless
from trainer.training import loop


def train(session: Session) -> None:
    job = session.job
    if job.backbone is None:
        train_candidate(session)
        return
    dataset, embedding = sample_of(session.dataset()), job.job_of(job.backbone)
    # Building the backbone draws random numbers, which a resume that skips it would not.
    with torch.random.fork_rng(devices=[]), session.part(embedding, session.logs) as part:
        space = EmbeddingSpec.of(embedding.weights, loop.described(part, dataset))
        if not session.sum(session.rank == 0 and near_copies.stored(job) is not None)[0]:
            near_copies.find(part, dataset, embed(part, dataset).vectors)
    session.accelerator.reset_memory_stats()
    loop.train(session, near=near_copies.stored(job), files={SPACE: space.to_bytes()})


def train_candidate(session: Session, lessons: loop.Lessons | None = None) -> None:
    """Trains until the epochs are done, or until the score that the job has to reach is out of reach."""
    job = session.job
    give_up = functools.partial(is_hopeless, planned=job.settings.epochs, to_reach=job.to_reach)
    loop.train(
        session, give_up if job.to_reach else None, near_copies.stored(session.whole_job), lessons=lessons
    )
