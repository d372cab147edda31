import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_PROGRAM = """
import json, sys
from orchestrator.cli import transcribe
try:
    import kaldiio
except SystemExit:
    sys.exit(any(map(transcribe.main, json.loads(sys.argv[1]))))
sys.exit("kaldiio can be imported")
"""


def transcribe_without_kaldiio(*calls):
    """The split lines that `korch transcribe` prints for these arguments, where importing kaldiio exits."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kaldiio.py").write_text("raise SystemExit('kaldiio was imported')")
        path = os.pathsep.join([folder, str(Path(__file__).parents[2])])
        command = [sys.executable, "-c", _PROGRAM, json.dumps(calls, default=str)]
        done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line.split() for line in done.stdout.splitlines()]
