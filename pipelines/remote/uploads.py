"""Local files that a cloud run needs, kept in the bucket under their content's hash."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

from components.jobs.training_version import training_version
from pipelines.config import is_local_path
from pipelines.docker import packing
from pipelines.remote import new_labels
from pipelines.remote.reporting import Changes
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.networks import user_code
from trainer.settings import parse_settings


def upload_trainer_package(root: str, changes: Changes) -> dict[str, str]:
    """Uploads the trainer as a package. Returns the fields of a TemplateConfig that name it."""
    project = packing.trainer_project()
    name, sdist = packing.build_sdist(project)
    location = upload_once(root, packing.content_hash(project), name, sdist, changes)
    return {"package_uri": location, "package_code": training_version()}


def with_files_uploaded(
    root: str, raw_settings: Mapping[str, Any], changes: Changes, mount: str = ""
) -> dict[str, Any]:
    """The settings, with each local file that they name exchanged for its copy in the bucket.

    Images of `new_labels` that lie under `mount` are on a volume that the run can read.
    """
    settings = dict(raw_settings)
    if is_local_path(folder := str(raw_settings.get("unlabelled", ""))):
        raise InputError(
            f"unlabelled={folder} is on this machine. Like the data, copy those images to a bucket, and name them there."
        )
    if is_local_path(code := str(raw_settings.get("code", ""))):
        packed = user_code.pack(code)
        settings["code"] = upload_once(root, hashlib.sha256(packed).hexdigest(), "code.zip", packed, changes)
    for setting, stem in (("initial_weights", "weights"), ("corrections", "corrections"), ("costs", "costs")):
        if is_local_path(path := str(raw_settings.get(setting, ""))):
            file = storage.absolute(path)
            if not storage.exists(file):
                raise InputError(f"{setting}={file} is not a file. Name a local file or one in a bucket.")
            settings[setting] = upload_once(
                root, _file_hash(file), stem + os.path.splitext(file)[1], file, changes
            )
    if is_local_path(str(raw_settings.get("new_labels", ""))):
        images = storage.join(root, "_uploads", "images")
        table = new_labels.with_images_uploaded(images, parse_settings(raw_settings), changes, mount)
        settings["new_labels"] = upload_once(
            root, hashlib.sha256(table).hexdigest(), "new-labels.csv", table, changes
        )
    elif storage.is_bucket(str(raw_settings.get("new_labels", "")).strip()):
        new_labels.refuse_local_images(parse_settings(raw_settings), mount)
    if os.path.isabs(backbone := str(raw_settings.get("embedding_model", ""))):
        raise InputError(
            f"embedding_model={backbone} is on this machine. Copy that folder to a bucket, and name it there."
        )
    return settings


def upload_once(root: str, content_hash: str, name: str, content: bytes | str, changes: Changes) -> str:
    """Uploads bytes, or the file named by `content`, unless they are there. No model's name starts with "_"."""
    location = storage.join(root, "_uploads", content_hash[:24], name)
    if not storage.exists(location) and changes.allows(f"Upload {location}."):
        progress.say(f"Uploading {location}")
        if isinstance(content, str):
            storage.upload(content, location)
        else:
            storage.write_bytes(location, content)
    return location


def _file_hash(file: str) -> str:
    hashed = hashlib.sha256()
    with open(file, "rb") as stream:
        while chunk := stream.read(1 << 20):
            hashed.update(chunk)
    return hashed.hexdigest()
