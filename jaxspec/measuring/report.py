"""The results of `bench run` as one HTML page that loads nothing else."""

from functools import cache

import jinja2

from jaxspec.measuring.results import Results
from jaxspec.measuring.tables import conditions, figure_rows


@cache
def page_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxspec.measuring", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja")


def render_report(results: Results) -> str:
    speedups = [
        figures["decode_speedup"]["high"]
        for workload in results["workloads"].values()
        for figures in workload["summary"].values()
        if figures["decode_speedup"]
    ]
    return page_template().render(
        results, figure_rows=figure_rows, conditions=conditions(results), highest_speedup=max(speedups, default=1)
    )
