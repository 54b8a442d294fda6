"""The whole of Shardline as one step of your pipeline, and a step of yours that receives the champion.

shardline run photos --out runs --pipeline examples/pipelines/nested.py:train_and_announce --parameter note=/tmp/note.txt
"""

from kfp import dsl

import shardline

steps = shardline.components()


@steps.component
def announce(model: dsl.Input[dsl.Model], outcome: str, version: int, note: str) -> None:
    from trainer import storage
    from trainer.workspace.model_folder import ModelFolder

    text = f"The run ended {outcome}, and there is no champion."
    if version:
        classes = ModelFolder.open(model.uri).config().classes
        text = f"The run ended {outcome}. Version {version} at {model.uri} knows {', '.join(classes)}."
    storage.write_bytes(note, text.encode())


@dsl.pipeline(name="train-and-announce")
def train_and_announce(data: str, note: str):
    training = steps.pipeline(data=data).set_caching_options(False)
    announce(
        model=training.outputs["model"],
        outcome=training.outputs["outcome"],
        version=training.outputs["version"],
        note=note,
    ).set_caching_options(False)
