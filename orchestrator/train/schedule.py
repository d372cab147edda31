"""Kaldi's ramp of jobs and its learning rates. Arithmetic, and `schedule.tsv`."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from orchestrator.errors import DamagedFileError, KorchError
from orchestrator.options import Options

MAX_ITERATIONS = 1_000_000

_SHARE_AT_FULL_RATE = 0.3


@dataclass(frozen=True, slots=True)
class Iteration:
    iteration: int
    jobs: int
    learning_rate: float
    minibatch: int
    merge: Literal["average", "pick"]
    first_piece: int
    """Job n, counted from 1, trains on piece `first_piece + n - 1`. Pieces count on across epochs."""


def check_ramp_fits(options: Options, utterances: int) -> None:
    if utterances < options.num_jobs_final:
        raise KorchError(
            f"there are {utterances} training utterances, at all speeds, so the ramp cannot reach "
            f"num_jobs_final={options.num_jobs_final}. Add data, or set "
            f"num_jobs_initial={min(options.num_jobs_initial, utterances)} num_jobs_final={utterances}."
        )


def count_pieces(options: Options, frames: int, utterances: int) -> int:
    """Pieces in an epoch: as in Kaldi, but enough for the widest iteration, and none of them empty."""
    check_ramp_fits(options, utterances)
    return min(max(frames // options.samples_per_iter + 1, options.num_jobs_final), utterances)


def make_schedule(options: Options, pieces: int, unsettled: Collection[int] = (0,)) -> list[Iteration]:
    """In `unsettled` iterations the network has fresh weights, so jobs diverge and the best one is kept."""
    to_process = int(options.num_epochs * pieces)
    iterations = count_iterations(options, pieces)
    if not iterations:
        raise KorchError(f"num_epochs={options.num_epochs} is less than one iteration. Raise it.")
    if iterations > MAX_ITERATIONS:
        raise KorchError(
            f"the run would have {iterations:,} iterations, and the limit is {MAX_ITERATIONS:,}. "
            "Raise samples_per_iter or lower num_epochs."
        )
    schedule = []
    processed = 0
    for index in range(iterations):
        jobs = _jobs(options, index, iterations)
        progress = 1.0 if index == iterations - 1 else processed / to_process
        # Averaging divides the step by the number of jobs again.
        rate = _effective_rate(options, progress) * jobs
        if index in unsettled:
            row = Iteration(index, jobs, rate, max(1, options.minibatch_size // 2), "pick", processed)
        else:
            row = Iteration(index, jobs, rate, options.minibatch_size, "average", processed)
        schedule.append(row)
        processed += jobs
    return schedule


def _effective_rate(options: Options, progress: float) -> float:
    first, last = options.initial_effective_lrate, options.final_effective_lrate
    if options.lrate_decay == "linear":
        return last + (first - last) * min(1.0, (1 - progress) / (1 - _SHARE_AT_FULL_RATE))
    return float(first * (last / first) ** progress)


def iteration_at(options: Options, share: float, iterations: int) -> int:
    """The iteration by which the ramp has seen this share of the data."""
    first, last = options.num_jobs_initial, options.num_jobs_final
    if first == last:
        return int(0.5 + iterations * share)
    jobs = math.sqrt((1 - share) * first**2 + share * last**2)
    return int(0.5 + iterations * (jobs - first) / (last - first))


def count_iterations(options: Options, pieces: int) -> int:
    return 2 * int(options.num_epochs * pieces) // (options.num_jobs_initial + options.num_jobs_final)


def _jobs(options: Options, index: int, iterations: int) -> int:
    rise = options.num_jobs_final - options.num_jobs_initial
    ideal = options.num_jobs_initial + rise * index / iterations
    step = options.num_jobs_step if ideal >= options.num_jobs_step else 1
    return int(0.5 + ideal / step) * step


def in_whole_waves(options: Mapping[str, Any], slots: int) -> dict[str, int]:
    """The changes to the options after which every number of jobs is a multiple of `slots`."""
    first = max(options["num_jobs_initial"], slots)
    last = max(options["num_jobs_final"], first)
    if first == last:
        wanted = dict.fromkeys(["num_jobs_initial", "num_jobs_final"], int(0.5 + first / slots) * slots)
    else:
        wanted = {"num_jobs_initial": first, "num_jobs_step": slots, "num_jobs_final": last}
    return {name: value for name, value in wanted.items() if value != options[name]}


def read_schedule(path: Path) -> list[Iteration]:
    """Empty until it has been written."""
    try:
        rows = [line.split("\t") for line in path.read_text().splitlines()[1:]]
        return [
            Iteration(
                int(r[0]),
                int(r[1]),
                float(r[2]),
                int(r[3]),
                "pick" if r[4] == "pick" else "average",
                int(r[5]),
            )
            for r in rows
        ]
    except FileNotFoundError:
        return []
    except (ValueError, IndexError):
        raise DamagedFileError(path, "it is cut short or overwritten. The next run makes it again") from None


def format_schedule(schedule: Sequence[Iteration]) -> str:
    rows = (
        f"{row.iteration}\t{row.jobs}\t{row.learning_rate:.15g}\t{row.minibatch}\t{row.merge}\t{row.first_piece}\n"
        for row in schedule
    )
    return "iteration\tjobs\tlearning_rate\tminibatch\tmerge\tfirst_piece\n" + "".join(rows)
