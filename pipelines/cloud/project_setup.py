"""`shardline init`: the configuration file, and the commands that make a project match it."""

import json
import os
import shlex
from pathlib import Path

from pipelines.config import DEFAULT_FILE, Config, load_config, parse_config
from trainer import progress, storage
from trainer.errors import InputError

APIS = (
    "aiplatform.googleapis.com",
    "artifactregistry.googleapis.com",
    "cloudbuild.googleapis.com",
    "cloudresourcemanager.googleapis.com",
    "compute.googleapis.com",
    "iam.googleapis.com",
    "storage.googleapis.com",
)
# objectUser lacks storage.buckets.get, which Vertex asks of a pipeline's account.
BUCKET_ROLES = ("roles/storage.objectUser", "roles/storage.legacyBucketReader")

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
# emails = ["you@example.com"]  # mailed when a run ends; up to three

[labels]  # put on runs, training jobs and models, and so on the bill
# team = "vision"

[settings]  # `shardline settings` lists them; --set overrides them
# model_name = "flowers"
# hardware = "v100x4"
# max_hours = 6
"""


def write_config(file: str | None, given: dict[str, str]) -> Config:
    """A file that is already there is never changed."""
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


def setup_script(config: Config, member: str | None) -> list[str]:
    """Lines for a POSIX shell. `member` is who will publish and submit; by default, gcloud's own account."""
    project, bucket = f"--project {config.project}", f"gs://{config.bucket_name}"
    images, templates = config.image_repository, config.template_repository
    accounts = list(dict.fromkeys(filter(None, (config.service_account, config.build_service_account))))
    key = config.encryption_key

    def grant(resource: str, name: str, who: str, role: str) -> str:
        scope = {
            "projects": "--condition None",
            "artifacts repositories": f"--location {config.region} {project}",
            "iam service-accounts": project,
        }.get(resource, "")
        return f"gcloud {resource} add-iam-policy-binding {name} --member {who} --role {role} {scope}".strip()

    lines = ["# APIs, bucket, repositories and accounts"]
    lines.append(f"gcloud services enable {' '.join(APIS)} {project}")
    lines.append(
        f"gcloud storage buckets create {bucket} --location {config.region} --uniform-bucket-level-access "
        f"--public-access-prevention {project}"
    )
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
    if accounts:
        lines.append("sleep 30  # until the new accounts are known everywhere")
    if config.service_account:
        runner = f"serviceAccount:{config.service_account}"
        lines += [
            "# The account that runs the pipeline",
            grant("projects", config.project, runner, "roles/aiplatform.user"),
            *(grant("storage buckets", bucket, runner, role) for role in BUCKET_ROLES),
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
    you = shlex.quote(member) if member else '"user:$(gcloud config get-value account)"'
    lines += [
        "# Whoever publishes, submits and schedules",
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
        number = f"$(gcloud projects describe {config.project} --format 'value(projectNumber)')"
        agent = f'"serviceAccount:service-{number}@gcp-sa-aiplatform.iam.gserviceaccount.com"'
        lines += [
            "# The encryption key",
            f"gcloud beta services identity create --service aiplatform.googleapis.com {project}",
            grant("kms keys", key, agent, "roles/cloudkms.cryptoKeyEncrypterDecrypter"),
            f"gcloud storage service-agent --authorize-cmek {key} {project}",
            f"gcloud storage buckets update {bucket} --default-encryption-key {key}",
        ]
    return lines
