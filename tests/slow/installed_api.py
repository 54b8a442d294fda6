"""The Python API of an installed Shardline, on the folder that `shardline demo` has filled.

It has no `__main__` guard, as a user's script may have none.
"""

import sys
from pathlib import Path

import shardline

out = Path(sys.argv[1])
package = Path(shardline.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
assert (package / "py.typed").exists()

again = shardline.demo(out)
assert (again.outcome, again.version) == ("unchanged", 1), again
assert [run.outcome for run in shardline.list_runs(out).runs] == ["promoted", "unchanged"]

trial = shardline.run(
    out / "images",
    out,
    model_name="shapes",
    model="resnet10t",
    pretrained=False,
    image_size=32,
    epochs=1,
    trial=True,
)
assert trial.outcome == "trial" and trial.validation.count, trial

scored = shardline.evaluate("default", out / "images", out=out)
rows = shardline.predict(again.model, out / "images").predictions
right = sum(row.label == Path(row.path).parent.name for row in rows)
assert scored.count == len(rows) == 800
assert abs(scored.accuracy * 800 - right) <= 1 and right > 400, (scored.accuracy, right)

assert Path(shardline.compile(out / "pipeline.yaml").template).stat().st_size
assert shardline.components().pipeline.pipeline_spec.root.output_definitions.artifacts["model"]
print(f"The API works from {package}: {scored.accuracy:.1%} of {scored.count} images.")
