"""The figures of `bench run` as text, for the terminal and the HTML page alike."""

from collections.abc import Callable, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from jaxspec.measuring.comparison import Spread
from jaxspec.measuring.results import Results

MISSING = "-"
POSITIONS_LISTED = 8

NOTES = (
    "The baseline, none, is plain decoding. A speed-up is the median ratio of two runs of one prompt made back to "
    "back; brackets give the lowest and highest. Rates and times are medians and leave out compile time.",
    "Acceptance at a position is the share of the drafts made at that position that were kept.",
    "Drafting and verifying are one fused call, so their times are apportioned from measured costs.",
    "Spread is the range of a prompt's wall-clock times over their median.",
    "Peak memory is the most that this process has held so far, with every contender loaded. "
    "Extra memory is the drafter's own weights and state.",
    "Energy counts whole processor packages (RAPL) and GPUs (NVML), prefill and other programs included. "
    "It is left out where no counter can be read.",
)


def ranged(spread: Spread, pattern: str = "{:.2f}") -> str:
    median, low, high = (pattern.format(value) for value in (spread["median"], spread["low"], spread["high"]))
    return median if low == high else f"{median} ({low}-{high})"


def by_position(shares: list[float]) -> str:
    listed = " ".join(f"{100 * share:.0f}" for share in shares[:POSITIONS_LISTED])
    return listed + " ..." * (len(shares) > POSITIONS_LISTED) or MISSING


FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "decode_speedup": ("Decode speed-up", ranged),
    "wall_speedup": ("Whole-request speed-up", ranged),
    "identical_text": ("Text identical", lambda identical: "yes" if identical else "NO"),
    "decode_tok_s": ("Decode, tokens/s", lambda spread: ranged(spread, "{:.1f}")),
    "prefill_tok_s": ("Prefill, tokens/s", "{:,.0f}".format),
    "ttft_ms": ("First token, ms", "{:,.0f}".format),
    "wall_ms": ("Wall clock, ms", "{:,.0f}".format),
    "repeat_spread": ("Spread over repeats", "{:.1%}".format),
    "tokens_per_round": ("Tokens a round", "{:.2f}".format),
    "acceptance": ("Acceptance", "{:.0%}".format),
    "acceptance_by_position": ("By position, %", by_position),
    "draft_ms": ("Draft time, ms", "{:,.0f}".format),
    "verify_ms": ("Verify time, ms", "{:,.0f}".format),
    "peak_memory_mb": ("Peak memory, MB", "{:,.0f}".format),
    "extra_memory_mb": ("Extra memory, MB", "{:,.1f}".format),
    "joules_per_token": ("Joules a token", "{:.3f}".format),
}


def figure_rows(summary: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """A row for each figure that any contender has: its label, then a cell for each contender."""
    rows = []
    for field, (label, show) in FIGURES.items():
        cells = [MISSING if figures[field] is None else show(figures[field]) for figures in summary.values()]
        if set(cells) != {MISSING}:
            rows.append([label, *cells])
    return rows


def listing(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items() if value not in (None, [], ()))


def machine_line(machine: Mapping[str, Any]) -> str:
    return (
        f"{machine['processor']}, {machine['usable_threads']} threads, {machine['memory_gb']} GB, {machine['system']}; "
        f"devices: {', '.join(machine['devices'])}; {listing(machine['versions'])}"
    )


def conditions(results: Results) -> list[tuple[str, str]]:
    """What the figures were measured on, as (label, text)."""
    return [
        *((f"Draft {name}", listing(contender["settings"])) for name, contender in results["contenders"].items()),
        ("Sampling", listing(results["sampling"])),
        ("Machine", machine_line(results["machine"])),
        ("Energy counters", ", ".join(results["energy_counters"]) or "none readable"),
    ]


def print_tables(results: Results) -> None:
    # Names come from the user, so nothing here may be read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    for name, workload in results["workloads"].items():
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column(f"{name} ({len(workload['trials'])} pairs)", overflow="fold")
        for contender in workload["summary"]:
            table.add_column(contender, justify="right", overflow="fold")
        for row in figure_rows(workload["summary"]):
            table.add_row(*row)
        console.print(table)
    for label, text in conditions(results):
        console.print(f"{label}: {text}")
    console.print("\n" + " ".join(NOTES), style="dim")
