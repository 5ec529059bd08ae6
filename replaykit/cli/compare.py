"""`replaykit compare`: a table and a chart of several runs."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from replaykit._outputs import check_file
from replaykit.agents.compare.results import Report, Summary, compare, summaries
from replaykit.agents.runs.folder import RunFolder
from replaykit.cli import paths
from replaykit.cli._parse import parse


@dataclass
class Options:
    """Compare runs. Those that differ only in their seed give one mean and standard deviation."""

    runs: tyro.conf.Positional[list[paths.Existing]]
    """Run folders, or folders that have runs in them."""
    out: paths.NewFile | None = None
    """Also draw the learning curves, into a .png, .pdf or .svg file."""
    overwrite: bool = False
    """Replace that file if it exists."""
    json: bool = False
    """Print only JSON: results, atari and notes."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "compare")
    if not options.runs:
        raise ValueError("compare needs at least one run folder")
    results, notes = compare(options.runs)
    if options.out:
        read = [x for result in results for run in result.runs for x in RunFolder(run.path).files()]
        check_file(options.out, overwrite=options.overwrite, sources=read)
        from replaykit.agents.compare.chart import draw  # matplotlib is slow to import

        draw(results, options.out)
    for note in notes:
        print(f"Note: {_printable(note)}.", file=sys.stderr)
    reports, atari = [result.report() for result in results], summaries(results)
    if options.json:
        print(json.dumps({"results": reports, "atari": atari, "notes": notes}))
        return
    _print_table([_result_row(report) for report in reports])
    if several := [summary for summary in atari if summary["games"] > 1]:
        print()
        _print_table([_summary_row(summary) for summary in several])
    if options.out:
        print(f"\nThe chart is {options.out}")


def _result_row(report: Report) -> dict[str, str]:
    least, most, spread = min(report["steps"]), max(report["steps"]), report["std_return"]
    digits = 2 if max(map(abs, report["returns"])) < 10 else 1
    mean = f"{report['mean_return']:,.{digits}f}"
    return {
        "Environment": report["env"],
        "Agent": report["label"],
        "Seeds": str(len(report["seeds"])),
        "Steps": f"{most:,}" if least > 0.99 * most else f"{least:,} to {most:,}",
        "Return": mean if spread is None else f"{mean} +/- {spread:,.{digits}f}",
        "From": report["source"],
        "Human-normalised": _percent(report["human_normalised"]),
    }


def _summary_row(summary: Summary) -> dict[str, str]:
    return {
        "Agent": summary["label"],
        "Sticky actions": f"{summary['sticky_actions']}"
        if summary["sticky_actions"] is not None
        else "",
        "Games": str(summary["games"]),
        "Median": _percent(summary["median"]),
        "Mean": _percent(summary["mean"]),
        "Atari-5": _percent(summary["atari_5"]),
    }


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}%"


def _print_table(rows: list[dict[str, str]]) -> None:
    """Print a Markdown table, which reads well in a terminal too, without its empty columns."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, *([_printable(row[x]).replace("|", "\\|") for x in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for cells in lines:
        print("| " + " | ".join(map(str.ljust, cells, widths)) + " |")


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)
