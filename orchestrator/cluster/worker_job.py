"""A worker's queue job: `python -m orchestrator.cluster.worker_job EXP MAILBOX COMMAND…`."""

import sys
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.cluster.relay import attend
from orchestrator.errors import KorchError, explain
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.paths import Experiment


def main(root: str, mailbox: str, *command: str) -> int:
    try:
        with Ownership(Experiment(Path(root))).serve():
            attend(Path(mailbox), command)
    except KeyboardInterrupt:
        return 130
    except (KorchError, OSError) as error:
        say(f"error: {explain(error)}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
