"""Pages from templates. Those of HTML are self-contained, and escape everything that comes from a model or a user."""

import base64
from typing import Any

import jinja2

from sophia_eval.report.figures import COLOURS

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sophia_eval.report"),
    autoescape=jinja2.select_autoescape(disabled_extensions=["md"], default=True),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def embedded(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def page(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(colours=COLOURS, **values)
