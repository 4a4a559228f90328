"""A report as one page. It is all drawn here: the page's script only switches and highlights."""

import jinja2

from snell.explain import text, units
from snell.explain.findings import Findings
from snell.explain.page import charts, diagrams

GOLDEN_ANGLE = 137.5  # degrees of hue between kernels, which keeps any few of them apart


def render(report: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: round(value, 2) if isinstance(value, float) else value,
    )
    words = text.where, text.made, text.passes, text.provenance, text.timing, text.roofline
    numbers = units.duration, units.size, units.bandwidth, units.amount, units.percent
    environment.filters |= {x.__name__: x for x in (*words, *numbers, units.counted, hue)}
    template = environment.get_template("page.html")
    return template.render(report=report, charts=charts, diagrams=diagrams)


def hue(kernel: str) -> int:
    return round(255 + (int(kernel.removeprefix("K")) - 1) * GOLDEN_ANGLE) % 360
