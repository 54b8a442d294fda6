"""Self-contained HTML reports. Every value is escaped, so users' text stays text."""

import base64
import functools
import hashlib
from importlib import resources
from typing import Any

import jinja2
import markupsafe


def render(template_name: str, **values: Any) -> str:
    page = _environment().get_template(template_name).render(**values)
    # File names that are not valid Unicode would otherwise fail when the page is saved.
    return page.encode(errors="backslashreplace").decode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("components.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = "{:,}".format
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["base64"] = _base64
    environment.filters["jpeg_uri"] = lambda jpeg: f"data:image/jpeg;base64,{_base64(jpeg)}"
    environment.globals |= {"script": _script, "script_hash": _script_hash}
    return environment


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _script(*names: str) -> markupsafe.Markup:
    """These files of the templates' folder, as one script."""
    folder = resources.files("components.reports").joinpath("templates")
    texts = (folder.joinpath(name).read_text("utf-8") for name in names)
    return markupsafe.Markup("\n".join(['"use strict";', *texts]))


def _script_hash(*names: str) -> str:
    """For a page's content policy, which then lets no other script run."""
    return f"sha256-{_base64(hashlib.sha256(_script(*names).encode()).digest())}"
