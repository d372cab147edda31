"""How many jobs one GPU runs at a time, and into how many parts they cut their minibatches."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.base.console import say, warn
from orchestrator.base.wording import counted, gibibytes

MAX_AUTO_LANES = 8
MAX_SPLITS = 64
WORTHWHILE_GAIN = 1.1  # below this, a gain is hard to tell from noise
USABLE_MEMORY = 0.9


@dataclass(frozen=True)
class Timing:
    """A finished job on a lane that had run one before, so that no start-up cost is in it."""

    work: float
    seconds: float
    device_seconds: float  # each second is divided among the jobs that ran in it
    peak_memory: int | None  # of the whole worker


class Sharing:
    """Under `auto`, adds one lane at a time for as long as real jobs show that it pays."""

    def __init__(self, name: str, jobs_per_gpu: int | Literal["auto"]) -> None:
        self.lanes = 1 if jobs_per_gpu == "auto" else jobs_per_gpu
        self.splits = 1
        self.measuring = jobs_per_gpu == "auto"
        self._name = name
        self._timings: list[Timing] = []
        self._rates: list[float] = []  # work per second, with 1, 2, ... lanes

    def record(self, timing: Timing, memory: tuple[int, int] | None) -> None:
        # A job that had fewer neighbours for much of its time, as in a last wave, says nothing of this level.
        if not self.measuring or timing.seconds < (self.lanes - 0.3) * timing.device_seconds:
            return
        self._timings.append(timing)
        if len(self._timings) < max(3, 2 * self.lanes):
            return
        self._rates.append(sum(t.work for t in self._timings) / sum(t.device_seconds for t in self._timings))
        self._timings = []
        if self.lanes > 1 and self._rates[-1] < WORTHWHILE_GAIN * self._rates[-2]:
            self.lanes -= 1
            self._settle("more does not pay")
        elif shortage := self._shortage(timing.peak_memory, memory):
            self._settle(shortage)
        elif self.lanes == MAX_AUTO_LANES:
            self._settle("no more are tried")
        else:
            self.lanes += 1

    def relieve(self, lanes_in_use: int) -> bool:
        """Respond to a job that ran out of memory. False if there is nothing left to try."""
        self.measuring = False
        if lanes_in_use > 1:
            self.lanes = min(self.lanes, lanes_in_use - 1)
            warn(f"{self._name} ran out of memory, so it now runs {counted(self.lanes, 'job')} at a time")
            return True
        if self.splits >= MAX_SPLITS:
            return False
        self.lanes, self.splits = 1, 2 * self.splits
        warn(
            f"{self._name} ran out of memory, so its minibatches now go in {self.splits} parts. "
            "Their gradients are summed, so the learning rate stays as it is."
        )
        return True

    def finish(self) -> None:
        if self.measuring:
            self.lanes = max(1, len(self._rates))
            self._settle("there were too few jobs to measure more")

    def _shortage(self, peak: int | None, memory: tuple[int, int] | None) -> str | None:
        if memory is None:
            return None  # running out is survived, so it can be tried
        used, total = max(memory[0], peak or 0), memory[1]
        per_job = (peak or used) / self.lanes
        if used + per_job <= USABLE_MEMORY * total:
            return None
        return f"another job of {gibibytes(per_job)} would not fit in {gibibytes(total)}"

    def _settle(self, reason: str) -> None:
        self.measuring = False
        gains = [
            f"{rate / self._rates[0]:.2f}x with {lanes}" for lanes, rate in enumerate(self._rates[1:], 2)
        ]
        measured = f" (throughput against one job: {', '.join(gains)})" if gains else ""
        say(
            f"jobs_per_gpu=auto: {self._name} runs {counted(self.lanes, 'job')} at a time; {reason}{measured}"
        )
