"""Rewrites the tables of docs/performance.md."""

from benchmarks.common import Row, Rows
from jaxspec.measuring.tables import listing, machine_line
from jaxspec.models.errors import InputError


def with_section(page: str, name: str, tables: str, rows: Rows) -> str:
    """The page with new tables, and the conditions of their rows, between the markers of one section."""
    before, begin, rest = page.partition(f"<!-- begin {name} -->")
    _, end, after = rest.partition(f"<!-- end {name} -->")
    if not end:
        raise InputError(f"The page lacks <!-- begin {name} --> or <!-- end {name} -->. Put both back.")
    by_machine: dict[str, list[Row]] = {}
    for row in rows.values():
        by_machine.setdefault(machine_line(row["machine"]), []).append(row)
    measured_on = "\n\n".join(_conditions(machine, each, len(by_machine) > 1) for machine, each in by_machine.items())
    return f"{before}{begin}\n{tables}\n\n{measured_on}\n{end}{after}"


def _conditions(machine: str, rows: list[Row], names_files: bool) -> str:
    settings: dict[str, dict[str, None]] = {}
    for name, value in (pair for row in rows for pair in row["settings"].items()):
        settings.setdefault(name, {})[str(value)] = None
    listed = listing({name: " or ".join(values) for name, values in settings.items()})
    files = ", ".join(dict.fromkeys(row["file"] for row in rows)) + ": measured" if names_files else "Measured"
    return f"{files} on {'; '.join(filter(None, (machine, listed)))}."
