"""The figures of docs/performance.md and benchmarks/README.md are those of benchmarks/results."""

import re

import pytest

from benchmarks.__main__ import SECTIONS
from benchmarks.records import ROOT, all_rows, caption, open_record, read_records, short_name
from jaxspec.measuring.results import results_json

RECORDS = read_records(ROOT / "benchmarks/results")


def figures_by_row(text):
    rows = (line.strip("|").split("|") for line in text.splitlines() if line.startswith("|"))
    figures = ([cell.strip() for cell in cells if re.fullmatch(r" \d[\d.,%() -]*(\w+/s )?", cell)] for cells in rows)
    return [row for row in figures if row]


def is_within(shown, drawn):
    remaining = iter(drawn)
    return all(figure in remaining for figure in shown)


@pytest.mark.parametrize("page", ["docs/performance.md", "benchmarks/README.md"])
def test_each_row_of_a_page_is_part_of_one_that_the_records_give(page):
    sections = [pair for record in RECORDS for pair in record["sections"].items()]
    drawn = [row for name, rows in sections for row in figures_by_row(SECTIONS[name].tables(rows))]
    shown = figures_by_row((ROOT / page).read_text(encoding="utf-8"))
    assert len(shown) > 20
    assert [row for row in shown if not any(is_within(row, each) for each in drawn)] == []


def test_every_stored_section_has_a_caption():
    for record in RECORDS:
        for rows in record["sections"].values():
            assert caption(record, rows).startswith(f"{record['processor']}, commit {record['commit']}")


def test_a_record_has_the_rows_of_one_processor():
    for record in RECORDS:
        assert {short_name(row["machine"]["processor"]) for row in all_rows(record)} == {record["processor"]}


def test_another_processor_or_commit_gets_a_file_of_its_own(tmp_path):
    runs = [("AMD EPYC (family 25, model 1)", "aaa"), ("AMD EPYC (family 25, model 1)", "bbb"), ("Apple M2/Pro", "aaa")]
    for day, (processor, commit) in enumerate(runs):
        path, record = open_record(tmp_path, processor, commit)
        assert not record["sections"]
        record["sections"]["startup"] = {"a file": {"cold_s": 70 + day, "settings": {}, "measured": f"day {day}"}}
        path.write_text(results_json(record))
    assert open_record(tmp_path, *runs[0])[1]["sections"]["startup"]["a file"]["cold_s"] == 70
    assert [caption(record, record["sections"]["startup"]) for record in read_records(tmp_path)] == [
        "Apple M2/Pro, commit aaa",
        "Zen 3, commit bbb",
        "Zen 3, commit aaa",
    ]
