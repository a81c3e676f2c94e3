"""The raw times: one file for each processor and commit, in benchmarks/results."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row, Rows
from jaxspec.errors import InputError
from jaxspec.measuring.results import Results, new_results, read_results
from jaxspec.measuring.tables import listing

ROOT = Path(__file__).parent.parent
FORMAT = "jaxspec-benchmarks"
PRODUCT = ("jaxspec", "models", "drafters", "pallas_kernels")
# A virtual machine gives only "AMD EPYC" or "Xeon" as its name, so the generation is told by these numbers.
GENERATIONS = {
    "(family 6, model 106)": "Ice Lake",
    "(family 6, model 143)": "Sapphire Rapids",
    "(family 6, model 207)": "Emerald Rapids",
    "(family 25, model 1)": "Zen 3",
    "(family 25, model 17)": "Zen 4",
    "(family 26, model 2)": "Zen 5",
}


def short_name(processor: str) -> str:
    return next((name for numbers, name in GENERATIONS.items() if processor.endswith(numbers)), processor)


def product_commit() -> str:
    """The last commit that changed the product, so that committing results or docs does not start a new record."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words, "--", *PRODUCT], cwd=ROOT, text=True).strip()

    try:
        return git("log", "-1", "--format=%h") + ("-modified" if git("status", "--porcelain") else "")
    except (OSError, subprocess.CalledProcessError):
        raise InputError("Results are kept by commit, and Git cannot name this one. Run from a clone.") from None


def open_record(folder: Path, processor: str, commit: str) -> tuple[Path, Results]:
    """The file for this processor and commit, and what it holds so far."""
    name = short_name(processor)
    path = folder / f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))}-{commit}.json"
    if path.exists():
        return path, read_results(path, FORMAT)
    return path, new_results(FORMAT, processor=name, commit=commit, sections={})


def read_records(folder: Path) -> list[Results]:
    """The newest first."""
    records = [read_results(path, FORMAT) for path in sorted(folder.glob("*.json"))]
    return sorted(records, key=lambda record: max(row["measured"] for row in all_rows(record)), reverse=True)


def caption(record: Results, rows: Rows) -> str:
    """The processor, the commit and the settings of these rows."""
    settings: dict[str, dict[str, None]] = {}
    for name, value in (pair for row in rows.values() for pair in row.get("settings", {}).items()):
        settings.setdefault(name, {})[str(value)] = None
    listed = listing({name: " or ".join(values) for name, values in settings.items()})
    return f"{record['processor']}, commit {record['commit']}" + (f" ({listed})" if listed else "")


def all_rows(record: Results) -> Iterator[Row]:
    return (row for rows in record["sections"].values() for row in rows.values())
