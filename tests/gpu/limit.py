"""`python -m tests.gpu.limit SECONDS COMMAND...` is `timeout`, but also ends the command's descendants."""

import contextlib
import signal
import subprocess
import sys

from orchestrator.slots.descendants import adopt_orphans, end_descendants

TIMED_OUT = 124
LAST_WORDS_SECONDS = 3


def main(seconds, *command):
    adopt_orphans()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        process = subprocess.Popen(command)
        return process.wait(float(seconds))
    except subprocess.TimeoutExpired:
        # Python then shows where it stood, and pytest reports on the tests so far.
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(LAST_WORDS_SECONDS)
        return TIMED_OUT
    finally:
        end_descendants()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
