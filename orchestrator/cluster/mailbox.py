"""A worker's standard streams as two files on the shared disk, since a batch job has none."""

import time
from pathlib import Path

from orchestrator.cluster.tail import Tail

# The longer a job has run, the less its end is looked for: a delay of 5%, for few reads of a shared disk.
_PAUSE_PER_QUIET_SECOND = 0.05
_SHORTEST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.1


class Mailbox:
    """One end. Each file has one writer, so appending is safe on NFS too."""

    def __init__(self, incoming: Path, outgoing: Path) -> None:
        self.paths = incoming, outgoing
        self._tail = Tail(incoming)
        self._last_news = self._last_look = time.monotonic()

    @property
    def pause(self) -> float:
        """Seconds until the next look is due."""
        interval = (self._last_look - self._last_news) * _PAUSE_PER_QUIET_SECOND
        interval = min(max(interval, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        return max(0.0, self._last_look + interval - time.monotonic())

    def send(self, message: bytes) -> None:
        with self.paths[1].open("ab") as stream:
            stream.write(message)

    def receive(self) -> list[bytes]:
        self._last_look = time.monotonic()
        return self._tail.read().splitlines()

    def expect_news(self) -> None:
        self._last_news = time.monotonic()
