"""Fill one of the HTML templates beside this file, and write it."""

from __future__ import annotations

import os
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lastuse.support.files import replacing
from lastuse.support.units import format_bytes


def render(template: str, **values: Any) -> str:
    """Fill a template.

    Every value is escaped. A lone surrogate, which no encoding takes, becomes a question mark.
    """
    templates = Environment(
        loader=PackageLoader("lastuse", "report"), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["bytes"] = format_bytes
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "sort_keys": True}
    return templates.get_template(template).render(**values).encode(errors="replace").decode()


def write_page(path: str | os.PathLike[str], page: str) -> None:
    """Write a page to a file, whole or not at all."""
    with replacing(path) as file:
        file.write(page.encode())
