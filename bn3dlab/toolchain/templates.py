"""Fills the package's Jinja templates. They are C++, Python and Markdown, so nothing is escaped."""

from functools import cache
from pathlib import Path
from typing import Any

TEMPLATES = Path(__file__).parents[1] / "templates"


@cache
def _environment() -> Any:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    # A line break or a backslash would carry a user's text out of a // comment.
    environment.filters["comment"] = lambda text: " ".join(text.replace("\\", "/").split())
    environment.globals["braced"] = lambda values: "{" + ", ".join(map(str, values)) + "}"
    return environment


def render(template: str, /, **fields: Any) -> str:
    return str(_environment().get_template(f"{template}.jinja").render(fields))
