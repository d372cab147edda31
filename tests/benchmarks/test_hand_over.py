import subprocess
import sys

from tests.benchmarks.test_runner import ROOT


def test_the_sleeping_worker_fits_the_real_job():
    """It replaces parts of a job, which no type check follows. `train` checks the mean of the models."""
    code = "from benchmarks.hand_over import train; train(2, 0.01, 1, 1, 16, '')"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
