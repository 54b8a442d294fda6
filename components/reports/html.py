"""Self-contained HTML reports. Every value is escaped, so users' text stays text."""

import base64
import functools
from typing import Any

import jinja2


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
    return environment
