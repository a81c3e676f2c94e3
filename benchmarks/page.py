"""Rewrites the tables of docs/performance.md."""

from benchmarks.common import Rows
from jaxspec.measuring.tables import listing, machine_line
from jaxspec.models.errors import InputError


def with_section(page: str, name: str, tables: str, rows: Rows) -> str:
    """The page with new tables, and the conditions of their rows, between the markers of one section."""
    before, begin, rest = page.partition(f"<!-- begin {name} -->")
    _, end, after = rest.partition(f"<!-- end {name} -->")
    if not end:
        raise InputError(f"The page lacks <!-- begin {name} --> or <!-- end {name} -->. Put both back.")
    conditions = dict.fromkeys(
        "; ".join(filter(None, (machine_line(row["machine"]), listing(row["settings"])))) for row in rows.values()
    )
    measured_on = "\n\n".join(f"Measured on {line}." for line in conditions)
    return f"{before}{begin}\n{tables}\n\n{measured_on}\n{end}{after}"
