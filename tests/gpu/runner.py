"""Runs commands under time limits, and writes `summary.txt` and `logs.tar.gz`."""

import os
import re
import subprocess
import sys
import tarfile
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu.limit import TIMED_OUT

ROOT = Path(__file__).parents[2]
LOG_SUFFIXES = {".html", ".json", ".jsonl", ".log", ".tsv", ".txt", ".yaml"}
LARGEST_LOG = 4_000_000
FIGURE_LINES, ERROR_LINES = 20, 8


@dataclass(frozen=True)
class Part:
    """The last lines that it prints are its figures. Its errors go to its log."""

    name: str
    command: list
    seconds: float
    expect: str = ""  # a pattern that a line of its output must match, since a skipped check exits with 0
    environment: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    verdict: str
    seconds: float = 0.0
    lines: tuple = ()


class Runner:
    """A stage is a list of lanes that run side by side. A lane is a list of parts that run in turn."""

    def __init__(self, stages, out, scratch, seconds):
        self._stages, self._out, self._scratch = stages, out, scratch
        self._deadline = time.monotonic() + seconds
        self._results = {part.name: Result("not run") for stage in stages for lane in stage for part in lane}
        self._running = {}

    def run(self):
        """Whether every part passed."""
        try:
            for stage in self._stages:
                self._run_stage([iter(lane) for lane in stage])
        finally:
            for process in self._running:
                process.terminate()
            for process, (part, start, _) in self._running.items():
                process.wait()
                self._results[part.name] = Result("interrupted", time.monotonic() - start)
            self._write_summary()
            self._pack_logs()
        return not self._failures()

    def _run_stage(self, lanes):
        for lane in lanes:
            self._start_next(lane)
        while self._running:
            time.sleep(0.05)
            for process in [each for each in self._running if each.poll() is not None]:
                part, start, lane = self._running.pop(process)
                result = self._judge(part, process.returncode, time.monotonic() - start)
                self._results[part.name] = result
                print(f"{part.name}: {result.verdict} after {result.seconds:.0f} s", flush=True)
                self._write_summary()
                self._start_next(lane)

    def _start_next(self, lane):
        start = time.monotonic()
        if start >= self._deadline or not (part := next(lane, None)):
            return
        limit = min(part.seconds, self._deadline - start)
        folder = self._scratch / part.name
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "output.txt").open("w") as output, (folder / "errors.txt").open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.gpu.limit", str(limit), *part.command],
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **part.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        self._running[process] = part, start, lane

    def _judge(self, part, status, seconds):
        output, errors = (
            (self._scratch / part.name / name).read_text(errors="replace")
            for name in ("output.txt", "errors.txt")
        )
        if status:
            verdict = "timed out" if status == TIMED_OUT else "failed"
        else:
            verdict = "passed" if re.search(part.expect, output, re.MULTILINE) else "gave no result"
        lines = _last_lines(output, FIGURE_LINES)
        return Result(
            verdict, seconds, lines if verdict == "passed" else lines + _last_lines(errors, ERROR_LINES)
        )

    def _failures(self):
        return [name for name, result in self._results.items() if result.verdict != "passed"]

    def _write_summary(self):
        """After each part, so that a run that is killed still leaves one."""
        results, failures = self._results.items(), self._failures()
        sections = [
            f"== {name}\n" + textwrap.indent("\n".join(result.lines), "  ")
            for name, result in results
            if result.lines
        ]
        table = [f"{name:<14}{result.verdict:<16}{result.seconds:>4.0f} s" for name, result in results]
        verdict = f"FAILED: {', '.join(failures)}" if failures else "PASSED"
        (self._out / "summary.txt").write_text("\n\n".join([*sections, "\n".join(table), verdict]) + "\n")

    def _pack_logs(self):
        with tarfile.open(self._out / "logs.tar.gz", "w:gz", compresslevel=3) as archive:
            for path in sorted(self._scratch.rglob("*")):
                if path.suffix in LOG_SUFFIXES and path.is_file() and path.stat().st_size <= LARGEST_LOG:
                    archive.add(path, "logs" / path.relative_to(self._scratch))


def _last_lines(text, count):
    return tuple(line[:200] for line in text.splitlines() if line.strip())[-count:]
