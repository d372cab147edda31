"""The driver's side of training: runs each iteration's jobs on the slots, and merges their models."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from orchestrator.console import say, warn
from orchestrator.disk import require_space
from orchestrator.errors import DamagedFileError, KorchError
from orchestrator.experiment import TRAIN, Experiment
from orchestrator.files import sync_file
from orchestrator.latency import eventually
from orchestrator.monitor.accounts import Accountant
from orchestrator.options import Options
from orchestrator.records import append_record, drop_torn_line, read_records
from orchestrator.schedule import Iteration
from orchestrator.slots.pool import Job, Outcome, Pool
from orchestrator.slots.timesheet import Timesheet
from orchestrator.tensors import Array, TensorFile
from orchestrator.train.checkpoint import read_model, write_model
from orchestrator.train.constraint import constrained
from orchestrator.train.merge import Merge, choose_jobs, find_bad_jobs
from orchestrator.train.plan import TrainingPlan
from orchestrator.train.settings import job_settings, network_options
from orchestrator.train.shelf import Shelf

_MOST_FALLBACKS = 3
# A shorter job is cheaper to run again after a power loss than to force onto the disk.
_SYNC_JOBS_LONGER_THAN_SECONDS = 5.0

_RECORDED_RESULTS = (
    "objective",
    "threads",
    "splits",
    "peak_memory",
    "checksum",
    "fast_paths",
    "device_seconds",
)

Record = dict[str, Any]


class Watcher(Protocol):
    """Reads checkpoints while the training goes on. No method blocks or fails."""

    def resume(self, iteration: int, end: int) -> None:
        """Training goes from this checkpoint until `end`. Any later ones are void."""

    def offer(self, iteration: int) -> set[int]:
        """This checkpoint is whole. Returns those that clean-up must spare."""

    def stopped_at(self) -> int | None:
        """The checkpoint to settle on, if training should go no further."""


class Trainer:
    def __init__(
        self,
        experiment: Experiment,
        options: Options,
        plan: TrainingPlan,
        pool: Pool,
        watcher: Watcher,
        accountant: Accountant | None = None,
    ) -> None:
        """`accountant` has the timesheet that the pool fills in."""
        self._experiment, self._options, self._plan, self._pool = experiment, options, plan, pool
        self._watcher = watcher
        self._accountant = accountant or Accountant(experiment, Timesheet())
        self._shelf = Shelf(experiment.models)
        self._inputs = {"egs": str(experiment.egs), "features": str(experiment.features(TRAIN))}
        self._background = ThreadPoolExecutor(1, "disk")
        self._merger = ThreadPoolExecutor(1, "merge")
        self._tidying: Future[None] | None = None

    def train(self, end: int, report: Callable[[Iteration, float], None]) -> None:
        """Carry on from the newest sound checkpoint until iteration `end` is the next."""
        for fallbacks_left in reversed(range(_MOST_FALLBACKS + 1)):
            try:
                for row in self._plan.schedule[self._resume(end) : end]:
                    if self._watcher.stopped_at() is not None:
                        break
                    report(row, self._iterate(row))
                return
            except DamagedFileError as error:
                if not fallbacks_left or not Path(error.path).is_relative_to(self._shelf.directory):
                    raise
                warn(f"{error}. It will be made again.")
            finally:
                self._finish_tidying()

    def _resume(self, end: int) -> int:
        newest = max(self._shelf.kept(), default=-1)
        if newest >= end and end < len(self._plan.schedule):
            return end
        iteration, model = self._newest_sound_model(newest)
        self._parent = model.checksum
        given = self._options.precision
        self._precision = model.fields["precision"] if given == "auto" else given
        if iteration < end:
            self._check_space(iteration)
        drop_torn_line(self._experiment.jobs)
        self._shelf.clear_jobs(sparing_from=iteration)
        self._finished = self._finished_jobs(iteration)
        self._watcher.resume(iteration, end)
        self._accountant.resume(iteration)
        return iteration

    def _newest_sound_model(self, newest: int) -> tuple[int, TensorFile]:
        """The combination needs all the late models, so training goes back to before a damaged one."""
        needed = sorted({newest, *(late for late in self._plan.late if late < newest)} - {-1})
        for iteration in needed:
            if not (model := self._sound_model(iteration)):
                return self._fall_back(iteration)
            if iteration == newest:
                return newest, model
        return 0, self._initialise()

    def _fall_back(self, damaged: int) -> tuple[int, TensorFile]:
        earlier = (kept for kept in reversed(self._shelf.kept()) if 0 < kept < damaged)
        sound, model = next(
            ((kept, read) for kept in earlier if (read := self._sound_model(kept))), (0, None)
        )
        say(f"falling back to iteration {sound}")
        self._shelf.rewind(sound)
        return sound, model or self._initialise()

    def _sound_model(self, iteration: int) -> TensorFile | None:
        eventually(self._shelf.model(iteration).exists)
        try:
            return read_model(self._shelf.model(iteration))
        except DamagedFileError as error:
            warn(str(error))
            return None

    def _initialise(self) -> TensorFile:
        payload = {
            "task": "initialise",
            **self._inputs,
            **self._options.model_dump(mode="json", include={"seed", "precision", "init_model"}),
            "network": network_options(self._options),
            "settings": job_settings(self._options),
            "output": str(self._shelf.model(0)),
        }
        (outcome,) = self._pool.run([Job(payload, self._experiment.logs / "nnet_init.log")])
        verb = "starts with" if self._plan.grows else "has"
        text = "the network {verb} {parameters:,} parameters, and trains in {precision}"
        say(text.format(verb=verb, **outcome.result))
        return read_model(self._shelf.model(0))

    def _check_space(self, iteration: int) -> None:
        models = self._plan.most_models_on_disk(self._options.preserve_model_interval)
        models -= len(list(self._shelf.directory.rglob("*.safetensors")))
        size = max(self._shelf.model(iteration).stat().st_size, self._plan.least_model_bytes)
        require_space(self._shelf.directory, models * size, "the checkpoints")

    def _finished_jobs(self, iteration: int) -> dict[int, Record]:
        """The jobs of this iteration that an interrupted run has left whole."""
        finished = {}
        for record in read_records(self._experiment.jobs) if self._shelf.job_models(iteration) else ():
            if (record["iteration"], record["parent"]) != (iteration, self._parent):
                continue
            if (path := self._shelf.job_model(iteration, record["job"])).exists():
                try:
                    if read_model(path).checksum == record["checksum"]:
                        finished[record["job"]] = record
                except DamagedFileError:
                    path.unlink()
        return finished

    def _iterate(self, row: Iteration) -> float:
        records, self._finished = self._finished, {}
        waiting = [job for job in range(1, row.jobs + 1) if job not in records]
        merge = Merge(partial(self._shelf.job_model, row.iteration), self._merger)

        def offer(job: int) -> None:
            if row.merge != "pick" and records[job]["objective"] is not None:
                merge.offer(job)

        for job in records:
            offer(job)
        self._accountant.running_jobs()
        for outcome in self._pool.run([self._job(row, job) for job in waiting]):
            job = waiting[outcome.index]
            records[job] = self._record(row, job, outcome)
            offer(job)
            if outcome.end - outcome.start > _SYNC_JOBS_LONGER_THAN_SECONDS:
                self._background.submit(sync_file, self._shelf.job_model(row.iteration, job))
                self._background.submit(sync_file, self._experiment.jobs)
        objectives = self._good_objectives(row, records)
        self._accountant.merging()
        self._advance(row, *merge.mean_of(choose_jobs(objectives, row.merge)))
        objective = fmean(objectives.values())
        self._accountant.close(row.iteration, objective, [records[job] for job in waiting])
        return objective

    def _log(self, row: Iteration, job: int) -> Path:
        return self._experiment.logs / f"train.{row.iteration}.{job}.log"

    def _job(self, row: Iteration, job: int) -> Job:
        payload = {
            "task": "train",
            **self._inputs,
            **job_settings(self._options),
            "size": self._plan.size(row.iteration),
            "model": str(self._shelf.model(row.iteration)),
            "parent": self._parent,
            "output": str(self._shelf.job_model(row.iteration, job)),
            "piece": row.first_piece + job - 1,
            "pieces_per_epoch": self._plan.pieces_per_epoch,
            "minibatch": row.minibatch,
            "num_readers": self._options.num_readers,
            "learning_rate": row.learning_rate,
            "precision": self._precision,
        }
        return Job(payload, self._log(row, job))

    def _record(self, row: Iteration, job: int, outcome: Outcome) -> Record:
        record = {
            "iteration": row.iteration,
            "job": job,
            **{name: getattr(outcome, name) for name in ("slot", "device", "host", "start", "end")},
            "frames": outcome.result["work"],
            **{name: outcome.result[name] for name in _RECORDED_RESULTS},
            **{name: getattr(outcome, name) for name in ("attempts", "seconds", "gauges")},
            "precision": self._precision,
            "parent": self._parent,
        }
        append_record(self._experiment.jobs, record)
        return record

    def _good_objectives(self, row: Iteration, records: Mapping[int, Record]) -> dict[int, float]:
        objectives = {job: records[job]["objective"] for job in sorted(records)}
        bad = find_bad_jobs(objectives)
        if len(bad) == len(objectives):
            raise KorchError(
                f"every job of iteration {row.iteration} diverged: {bad[1]} (see {self._log(row, 1)}). "
                f"The last good model is {self._shelf.model(row.iteration)}. To go on from it, lower "
                f"initial_effective_lrate and add stage={row.iteration}."
            )
        for job, reason in bad.items():
            warn(f"iteration {row.iteration}: job {job} is left out of the merge, as {reason}")
        return {job: value for job, value in objectives.items() if job not in bad}

    def _advance(self, row: Iteration, mean: Mapping[str, Array], fields: Mapping[str, Any]) -> None:
        following = row.iteration + 1
        merged = constrained(mean)
        self._accountant.saving()
        self._finish_tidying()
        self._parent = write_model(self._shelf.model(following), merged, fields, durable=False)
        self._accountant.tidying()
        self._tidying = self._background.submit(self._tidy, following, self._watcher.offer(following))

    def _tidy(self, newest: int, watched: set[int]) -> None:
        """Runs beside the next iteration. Nothing is removed until what replaces it is on the disk."""
        sync_file(self._shelf.model(newest))
        self._shelf.clean_up(newest, self._options.preserve_model_interval, {*self._plan.late, *watched})

    def _finish_tidying(self) -> None:
        tidying, self._tidying = self._tidying, None
        if tidying:
            tidying.result()
