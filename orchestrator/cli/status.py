"""`korch status EXP…`: how far a run is, where its time goes, and what to change."""

import argparse
import gc
import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.base.files import write_text
from orchestrator.monitor.run_state import look_at
from orchestrator.monitor.status import FORMAT_VERSION, Status
from orchestrator.monitor.terminal import compare, describe, differing_options

_WATCH_SECONDS = 2.0
_PLAIN_WATCH_SECONDS = 10.0
# A watch may stay open for days, on a login node or beside the training.
_MOST_SHARE_OF_A_CORE = 0.05
_MOST_COLUMNS = 100


def main(arguments: list[str]) -> int:
    given = _parse(arguments)
    if given.watch and sys.stdout.isatty() and not given.json:
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as live:
            for statuses in _looks(given, _WATCH_SECONDS):
                live.update(Text(_text(statuses)), refresh=True)
        return 0
    for look, statuses in enumerate(_looks(given, _WATCH_SECONDS if given.json else _PLAIN_WATCH_SECONDS)):
        if given.json:
            print(json.dumps(_fields(statuses), indent=None if given.watch else 1), flush=True)
        else:
            print("\n" * bool(look) + _text(statuses), flush=True)
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "korch status", description="Show how far a run is, where its time goes, and what to change."
    )
    parser.add_argument(
        "exp", type=Path, nargs="+", metavar="EXP", help="an experiment; several are compared"
    )
    parser.add_argument("--watch", action="store_true", help="keep looking, for as long as a run is alive")
    parser.add_argument("--json", action="store_true", help="print for programs; with --watch, a line a look")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write the report as it stands now")
    given = parser.parse_intermixed_args(arguments)
    if given.report and len(given.exp) > 1:
        parser.error("--report takes one experiment")
    if given.report and given.report.suffix not in (".html", ".htm"):
        parser.error(f"--report writes a page, so give it a name that ends in .html, not {given.report}")
    return given


def _looks(given: argparse.Namespace, seconds: float) -> Iterator[list[Status]]:
    # At Python's usual pace, the search for cycles in a long run's records takes a third of the time.
    gc.set_threshold(1_000_000)
    while True:
        start = time.process_time()
        statuses = [look_at(root) for root in given.exp]
        if given.report:
            from orchestrator.monitor.report import render_report

            write_text(given.report, render_report(statuses[0]))
        yield statuses
        if not given.watch or all(status.run.state != "alive" for status in statuses):
            return
        time.sleep(max(seconds, (time.process_time() - start) / _MOST_SHARE_OF_A_CORE))


def _text(statuses: list[Status]) -> str:
    columns = min(shutil.get_terminal_size((_MOST_COLUMNS, 0)).columns, _MOST_COLUMNS)
    return describe(statuses[0], columns) if len(statuses) == 1 else compare(statuses)


def _fields(statuses: list[Status]) -> dict[str, object]:
    if len(statuses) == 1:
        return statuses[0].as_json()
    return {
        "format_version": FORMAT_VERSION,
        "experiments": [status.as_json() for status in statuses],
        "differing_options": differing_options(statuses),
    }
