import os
import pty
import subprocess
import sys

from orchestrator.base.wording import format_duration

SHOW = """
from orchestrator.monitor.progress import show_progress
from orchestrator.options import Options
from orchestrator.train.schedule import make_schedule
schedule = make_schedule(Options(), 10)
with show_progress(schedule) as report:
    for row in schedule:
        report(row, -0.5)
"""
LAST = "iteration 20/20, 8 jobs, objective -0.5000, 0:00:00 left"


def test_without_a_terminal_progress_is_a_few_plain_lines():
    shown = subprocess.run([sys.executable, "-c", SHOW], capture_output=True, text=True, check=True).stderr
    assert shown.splitlines() == ["korch: iteration 1/20, 2 jobs, objective -0.5000", f"korch: {LAST}"]


def test_on_a_terminal_progress_is_a_bar():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONIOENCODING": "utf-8"}
    subprocess.run([sys.executable, "-c", SHOW], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode()
    assert LAST in shown and "━" in shown


def test_durations():
    assert [format_duration(s) for s in (59.6, 3723, 6 * 86400 + 60)] == ["0:01:00", "1:02:03", "6d 0h 01m"]
