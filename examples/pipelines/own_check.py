"""A pipeline made of Shardline's steps, with a check of your own between evaluate and register.

shardline run photos --out runs --pipeline examples/pipelines/own_check.py:checked_training --parameter most_megabytes=50
"""

from kfp import dsl

import shardline

steps = shardline.components()


@steps.component
def fits_the_device(
    model: dsl.Input[dsl.Model], metrics: dsl.Input[dsl.Metrics], most_megabytes: float
) -> str:
    """An objection, or nothing."""
    from trainer import storage

    megabytes = storage.stat(f"{model.uri}/model.safetensors").size / 1e6
    if megabytes <= most_megabytes:
        return ""
    return f"It is {metrics.metadata['accuracy']:.0%} accurate, but at {megabytes:.3g} MB too large for the device."


@dsl.pipeline(name="checked-training")
def checked_training(data: str, root: str = "auto", overrides: str = "none", most_megabytes: float = 100.0):
    plan = steps.plan(data=data, root=root, overrides=overrides)
    with steps.if_changed(plan):
        prepare = steps.prepare(plan)
        train = steps.train(prepare)
        evaluate = steps.evaluate(plan, prepare, train)
        check = fits_the_device(
            model=evaluate.outputs["model"],
            metrics=evaluate.outputs["metrics"],
            most_megabytes=most_megabytes,
        )
        steps.register(plan, evaluate, objection=check.output)
