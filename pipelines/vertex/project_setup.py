"""`shardline init`: the configuration file, and the commands that make a project match it."""

import json
import os
import re
import shlex
from pathlib import Path

from components.platforms.vertex.quota import READER_ROLE
from pipelines.config import DEFAULT_FILE, Config, load_config, parse_config
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress

APIS = (
    "aiplatform.googleapis.com",
    "artifactregistry.googleapis.com",
    "cloudbuild.googleapis.com",
    "cloudresourcemanager.googleapis.com",
    "compute.googleapis.com",
    "iam.googleapis.com",
    "serviceusage.googleapis.com",
    "storage.googleapis.com",
)
# objectUser lacks storage.buckets.get, which Vertex asks of a pipeline's account.
BUCKET_ROLES = ("roles/storage.objectUser", "roles/storage.legacyBucketReader")
# A grant must name the kind of its member, and gcloud may be signed in as either.
SIGNED_IN = (
    "account=$(gcloud config get account)",
    "case $account in *.gserviceaccount.com) kind=serviceAccount ;; *) kind=user ;; esac",
)

FILE = """\
project = {project}
region = {region}
bucket = {bucket}  # regional, and in the region above
service_account = {service_account}  # runs the pipeline and trains
build_service_account = {build_service_account}  # builds the images
image_repository = {image_repository}
template_repository = {template_repository}
# network = "projects/PROJECT_NUMBER/global/networks/NAME"
# encryption_key = "projects/PROJECT/locations/REGION/keyRings/RING/cryptoKeys/KEY"
# tensorboard = "projects/PROJECT/locations/REGION/tensorboards/NUMBER"  # receives the curves
# emails = ["you@example.com"]  # mailed when a run ends; up to three

[labels]  # put on runs, training jobs and models, and so on the bill
# team = "vision"

[settings]  # `shardline settings` lists them; --set overrides them
# model_name = "flowers"
# hardware = "v100x4"
# max_hours = 6
"""

# A shell of its own, so that an error does not close the terminal that this was pasted into. The braces make
# that shell read all of it first, and keep gcloud's prompts from taking the later lines as their answers.
SCRIPT = """\
sh -e <<'END_OF_SETUP'
{{
trap 'echo "The set-up stopped at the error above. Mend that and run it again: what is done is kept." >&2' EXIT
{lines}
trap - EXIT
echo "The set-up is complete."
}} </dev/null
END_OF_SETUP"""


def write_config(file: str | None, given: dict[str, str]) -> Config:
    """Writes the configuration file and returns its content. An existing file is never changed."""
    path = Path(file or DEFAULT_FILE).expanduser()
    if path.exists():
        config = load_config(str(path))
        wanted = parse_config(given)
        for name in given:
            shown = "root" if name == "bucket" else name
            if getattr(wanted, shown) != getattr(config, shown):
                raise InputError(f"{path} exists, with another {name}. Edit it, or remove it to start again.")
        progress.say(f"Keeping {path} as it is.")
        return config.require_cloud()
    if "project" not in given:
        raise InputError("Name your Google Cloud project: `shardline init --project PROJECT_ID`.")
    storage.require_writable(str(path), "--config", is_file=True)
    project = parse_config(given).project
    defaults = {
        "region": "us-central1",
        "bucket": f"gs://{project}-shardline",
        "service_account": f"shardline-run@{project}.iam.gserviceaccount.com",
        "build_service_account": f"shardline-build@{project}.iam.gserviceaccount.com",
    }
    config = parse_config(defaults | given)
    values = {name: json.dumps(value, ensure_ascii=False) for name, value in config.model_dump().items()}
    storage.write_bytes(os.path.abspath(path), FILE.format(**values).encode())
    progress.say(f"Wrote {path}.")
    return config


def runners_bucket_roles(config: Config) -> tuple[str, ...]:
    """The bucket roles of the run's account. Google asks for storage.admin when a job has a TensorBoard."""
    return (*BUCKET_ROLES, "roles/storage.admin") if config.tensorboard else BUCKET_ROLES


def guarded_script(config: Config, member: str | None) -> str:
    """The set-up as one text that stops at its first error, and can be run again."""
    return SCRIPT.format(
        lines="\n".join(_unless_there(config, line) for line in setup_script(config, member))
    )


def _unless_there(config: Config, line: str) -> str:
    """Guards a `create` command with a check, because creating a thing twice is an error."""
    creation = re.match(
        r"gcloud (storage buckets|artifacts repositories|iam service-accounts) create (\S+)", line
    )
    if not creation:
        return line
    kind, name = creation.groups()
    which = {
        "artifacts repositories": f"{name} --location {config.region}",
        "iam service-accounts": f"{name}@{config.project}.iam.gserviceaccount.com",
    }.get(kind, name)
    return f"gcloud {kind} describe {which} --project {config.project} >/dev/null 2>&1 ||\n  {line}"


def setup_script(config: Config, member: str | None) -> list[str]:
    """Lines for a POSIX shell. `member` is who will publish and submit; by default, gcloud's own account."""
    project, bucket = f"--project {config.project}", f"gs://{config.bucket_name}"
    images, templates = config.image_repository, config.template_repository
    accounts = list(dict.fromkeys(filter(None, (config.service_account, config.build_service_account))))
    key = config.encryption_key

    def grant(resource: str, name: str, who: str, role: str) -> str:
        scope = {
            "artifacts repositories": f"--location {config.region} {project}",
            "iam service-accounts": project,
        }.get(resource, "")
        # Without --condition, gcloud refuses to change a policy in which any binding has one.
        binding = f"--member {who} --role {role} --condition None"
        return f"gcloud {resource} add-iam-policy-binding {name} {binding} {scope}".strip()

    lines = ["# APIs, bucket, repositories and accounts"]
    lines.append(f"gcloud services enable {' '.join(APIS)} {project}")
    lines.append(
        f"gcloud storage buckets create {bucket} --location {config.region} --uniform-bucket-level-access "
        f"--public-access-prevention {project}"
    )
    lines += [
        "# Soft delete stays on, to protect images and models. It bills replaced checkpoints and cleaned files",
        f"# for seven more days. To turn it off: gcloud storage buckets update {bucket} --clear-soft-delete",
    ]
    lines += [
        f"gcloud artifacts repositories create {name} --repository-format {kind} "
        f"--location {config.region} {project}"
        for name, kind in ((images, "docker"), (templates, "kfp"))
    ]
    lines += [
        f"gcloud iam service-accounts create {account.partition('@')[0]} {project}"
        for account in accounts
        if account.endswith(f"@{config.project}.iam.gserviceaccount.com")
    ]
    number = f"$(gcloud projects describe {config.project} --format 'value(projectNumber)')"
    agent = f'"serviceAccount:service-{number}@gcp-sa-aiplatform.iam.gserviceaccount.com"'
    lines += [
        # The custom-code agent cannot be made ahead of the first job, so nothing is granted to it.
        "# Vertex's own service agent, which would otherwise be made during the first run",
        f"gcloud beta services identity create --service aiplatform.googleapis.com --quiet {project}",
        "sleep 30  # until the new accounts are known everywhere",
        grant("projects", config.project, agent, "roles/aiplatform.serviceAgent"),
    ]
    if config.service_account:
        runner = f"serviceAccount:{config.service_account}"
        lines += [
            "# The account that runs the pipeline",
            grant("projects", config.project, runner, "roles/aiplatform.user"),
            grant("projects", config.project, runner, READER_ROLE),
            *(grant("storage buckets", bucket, runner, role) for role in runners_bucket_roles(config)),
            *(
                grant("artifacts repositories", name, runner, "roles/artifactregistry.reader")
                for name in (images, templates)
            ),
            grant("iam service-accounts", config.service_account, runner, "roles/iam.serviceAccountUser"),
        ]
    if config.build_service_account:
        builder = f"serviceAccount:{config.build_service_account}"
        lines += [
            "# The account that builds the images",
            grant("projects", config.project, builder, "roles/logging.logWriter"),
            grant("storage buckets", bucket, builder, "roles/storage.objectViewer"),
            grant("artifacts repositories", images, builder, "roles/artifactregistry.writer"),
        ]
    if member and ":" not in member:
        member = f"{'serviceAccount' if member.endswith('.gserviceaccount.com') else 'user'}:{member}"
    you = shlex.quote(member) if member else '"$kind:$account"'
    lines += [
        "# Whoever publishes, submits and schedules",
        *(() if member else SIGNED_IN),
        *(
            grant("projects", config.project, you, f"roles/{role}")
            for role in (
                "aiplatform.user",
                "cloudbuild.builds.editor",
                "logging.viewer",
                "serviceusage.serviceUsageConsumer",
            )
        ),
        *(grant("storage buckets", bucket, you, role) for role in BUCKET_ROLES),
        grant("artifacts repositories", images, you, "roles/artifactregistry.reader"),
        grant("artifacts repositories", templates, you, "roles/artifactregistry.writer"),
        *(grant("iam service-accounts", name, you, "roles/iam.serviceAccountUser") for name in accounts),
    ]
    if key:
        lines += [
            "# The encryption key",
            grant("kms keys", key, agent, "roles/cloudkms.cryptoKeyEncrypterDecrypter"),
            f"gcloud storage service-agent --authorize-cmek {key} {project}",
            f"gcloud storage buckets update {bucket} --default-encryption-key {key}",
        ]
    return lines
