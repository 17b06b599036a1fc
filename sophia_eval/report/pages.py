"""Self-contained HTML pages. The templates escape everything that comes from a model or a user."""

import base64
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sophia_eval.report.figures import COLOURS, render

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sophia_eval.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def embedded(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode()


def page(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(colours=COLOURS, **values)
