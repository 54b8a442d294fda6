"""`make check-xla`: on XLA's CPU device the loop trains, is killed, resumes, and does not recompile at each step."""

import os
import subprocess
import sys
import tempfile

from pipelines.local.demo import draw_images
from tests.support import CHECKOUT, shardline
from tests.support.image_sets import prepared
from tests.support.training import job_for
from trainer.workspace.model_folder import ModelFolder

MODEL = {"model": "small_cnn:build", "code": str(CHECKOUT / "examples/own_model/small_cnn.py")}
MODEL |= {"epochs": 10, "learning_rate": 0.01, "min_crop_area": 0.7}
MOST_COMPILATIONS = 30


def main(python):
    library = subprocess.check_output(
        [python, "-c", "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"], text=True
    )
    # With PT_XLA_DEBUG_LEVEL, XLA explains each compilation on standard error.
    environment = os.environ | {
        "PJRT_DEVICE": "CPU",
        "LD_LIBRARY_PATH": library.strip(),
        "PT_XLA_DEBUG_LEVEL": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        draw_images(f"{folder}/images", per_class=100)
        dataset = prepared(f"{folder}/images", f"{folder}/out").dataset
        job = job_for(
            dataset, f"{folder}/out", hardware="v5e-1", workers=1, checkpoint_every_steps=20, **MODEL
        )
        launch = {
            "args": [python, "-m", "trainer.task", *job.arguments()],
            "cwd": CHECKOUT,
            "env": environment,
            "text": True,
        }
        with subprocess.Popen(**launch, stdout=subprocess.PIPE) as first:
            assert any("Saved the checkpoint" in line for line in first.stdout)
            first.kill()
        second = subprocess.run(**launch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert second.returncode == 0, second.stdout[-4000:]
        summary = ModelFolder.open(job.model).completion.training
        compilations = second.stdout.count("Compilation Cause")
        accuracy = shardline("evaluate", job.model, dataset.location, "--trust-code")["accuracy"]
    steps = summary.steps - summary.resumed_from_step
    print(
        f"{summary.device}: resumed from step {summary.resumed_from_step}; {compilations} compilations in {steps} steps"
    )
    print(f"Accuracy in plain PyTorch: {accuracy:.3f}")
    assert summary.resumed_from_step and 0 < compilations <= MOST_COMPILATIONS < steps / 5 and accuracy > 0.7


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
