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
    environment.filters["jpeg_uri"] = lambda jpeg: "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    environment.globals |= {"script": _script, "script_hash": _script_hash}
    return environment


def _script(name: str) -> markupsafe.Markup:
    return markupsafe.Markup(
        resources.files("components.reports").joinpath(f"templates/{name}").read_text("utf-8")
    )


def _script_hash(name: str) -> str:
    """For a page's content policy, which then lets no other script run."""
    return "sha256-" + base64.b64encode(hashlib.sha256(_script(name).encode()).digest()).decode()
