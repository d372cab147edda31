"""The driver's side of training: runs each iteration's jobs on the slots, and merges their models.

On one host, the slots wait only for the sum. Checksums, records and checkpoints are made behind them.
"""

import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from orchestrator.base import latency
from orchestrator.base.console import say, warn
from orchestrator.base.disk import require_space
from orchestrator.base.files import sync_file
from orchestrator.base.records import append_record, drop_torn_line, read_records
from orchestrator.base.shared_tensors import Attachments, can_share
from orchestrator.base.tensors import TensorFile, checksum_of
from orchestrator.errors import DamagedFileError, KorchError
from orchestrator.experiment.model_file import read_model, write_model
from orchestrator.experiment.paths import TRAIN, Experiment
from orchestrator.experiment.timings import TimingLog
from orchestrator.options import Options
from orchestrator.registry import NETWORKS, OBJECTIVES
from orchestrator.slots.pool import Job, Outcome, Pool
from orchestrator.slots.timesheet import Timesheet
from orchestrator.train.merge import Lent, Merger, Tensors, choose_jobs, find_bad_jobs
from orchestrator.train.merge_parts import count_parts, join_parts
from orchestrator.train.plan import TrainingPlan
from orchestrator.train.schedule import Iteration
from orchestrator.train.tasks import InitTask, Lending, MergePartTask, SharedModel, TrainTask

_MOST_FALLBACKS = 3
# A shorter job is cheaper to run again after a kill than to force onto the disk.
_KEEP_JOBS_LONGER_THAN_SECONDS = 30.0

_RECORDED_RESULTS = (
    "objective",
    "threads",
    "splits",
    "peak_memory",
    "fast_paths",
    "fallbacks",
    "device_seconds",
)

Record = dict[str, Any]


class Watcher(Protocol):
    """Reads checkpoints while the training goes on. No method blocks or fails.

    `offer` is called from the thread that writes the checkpoints, and never beside `resume`.
    """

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
        timings: TimingLog | None = None,
        decoding_bytes: int = 0,
    ) -> None:
        """`timings` has the timesheet that the pool fills in."""
        self._experiment, self._options, self._plan, self._pool = experiment, options, plan, pool
        self._watcher, self._decoding_bytes = watcher, decoding_bytes
        self._timings = timings or TimingLog(experiment, Timesheet())
        self._checkpoints = experiment.checkpoints
        self._inputs: dict[str, Any] = {
            "options": options,
            "egs": experiment.egs,
            "features": experiment.features(TRAIN),
        }
        self._in_memory = latency.VARIABLE not in os.environ and can_share()
        self._merger, self._outboxes = Merger(shared=self._in_memory), Attachments()
        self._slots = plan.most_jobs  # until an iteration has shown how many there are
        # Apart, so that a slow disk does not keep the workers' memory from them.
        self._recorder = ThreadPoolExecutor(1, "records")
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._flusher = ThreadPoolExecutor(1, "flush")
        self._recording: list[Future[None]] = []
        self._fallbacks: set[str] = set()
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
                if not fallbacks_left or not Path(error.path).is_relative_to(self._checkpoints.directory):
                    raise
                warn(f"{error}. It will be made again.")
            finally:
                wait(self._recording)
                self._finish_tidying()

    def _resume(self, end: int) -> int:
        newest = max(self._checkpoints.kept(), default=-1)
        if newest >= end and end < len(self._plan.schedule):
            return end
        iteration, model = self._newest_sound_model(newest)
        self._parent: Future[str] = Future()
        self._parent.set_result(model.checksum)
        self._start: dict[str, Any] = {"parent": model.checksum}
        # A new one, so that workers take back what they lent to an iteration that was given up.
        self._mark = 1 + secrets.randbits(62)
        given = self._options.precision
        self._precision = model.fields["precision"] if given == "auto" else given
        if iteration < end:
            self._check_space(iteration)
        drop_torn_line(self._experiment.jobs)
        self._checkpoints.clear_jobs(sparing_from=iteration)
        self._finished = self._finished_jobs(iteration)
        self._watcher.resume(iteration, end)
        self._timings.resume(iteration)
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
        earlier = (kept for kept in reversed(self._checkpoints.kept()) if 0 < kept < damaged)
        sound, model = next(
            ((kept, read) for kept in earlier if (read := self._sound_model(kept))), (0, None)
        )
        say(f"falling back to iteration {sound}")
        self._checkpoints.rewind(sound)
        return sound, model or self._initialise()

    def _sound_model(self, iteration: int) -> TensorFile | None:
        latency.appears(self._checkpoints.model(iteration))
        try:
            return read_model(self._checkpoints.model(iteration))
        except DamagedFileError as error:
            warn(str(error))
            return None

    def _initialise(self) -> TensorFile:
        payload = InitTask(**self._inputs, output=self._checkpoints.model(0)).payload()
        (outcome,) = self._pool.run([Job(payload, self._experiment.logs / "nnet_init.log")])
        verb = "starts with" if len(self._plan.growth) > 1 else "has"
        text = "the network {verb} {parameters:,} parameters, and trains in {precision}"
        say(text.format(verb=verb, **outcome.result))
        return read_model(self._checkpoints.model(0))

    def _check_space(self, iteration: int) -> None:
        models = self._plan.most_models_on_disk(self._options.preserve_model_interval)
        models -= len(list(self._checkpoints.directory.rglob("*.safetensors")))
        size = max(self._checkpoints.model(iteration).stat().st_size, self._plan.least_model_bytes)
        sizes = {"checkpoints": max(models, 0) * size, "decoding": self._decoding_bytes}
        require_space(self._checkpoints.directory, sizes)

    def _finished_jobs(self, iteration: int) -> dict[int, Record]:
        """The jobs of this iteration that an interrupted run has left whole."""
        finished = {}
        for record in read_records(self._experiment.jobs) if self._checkpoints.job_models(iteration) else ():
            if (record["iteration"], record["parent"]) != (iteration, self._parent.result()):
                continue
            if (path := self._checkpoints.job_model(iteration, record["job"])).exists():
                try:
                    if read_model(path).checksum == record["checksum"]:
                        finished[record["job"]] = record
                except DamagedFileError:
                    path.unlink()
        return finished

    def _iterate(self, row: Iteration) -> float:
        records, self._finished = self._finished, {}
        self._timings.running_jobs()
        # Jobs that an earlier run left have no checksums of their parts.
        spread = latency.VARIABLE in os.environ and row.merge != "pick" and not records
        if parts := count_parts(row.jobs, self._slots) if spread else 0:
            ran, mean, fields = self._merge_on_workers(row, records, parts)
        else:
            ran, mean, fields = self._merge_here(row, records)
        self._slots = len({record["slot"] for record in ran}) or self._slots
        objective = fmean(self._good_objectives(records))
        self._advance(row, mean, fields)
        self._timings.close(row.iteration, objective, ran)
        return objective

    def _merge_here(self, row: Iteration, records: dict[int, Record]) -> tuple[list[Record], Tensors, Record]:
        """Runs the jobs that have no record, and adds theirs. Returns those, the mean and its fields."""
        self._merger.begin(row.merge)
        for job, record in records.items():
            self._merger.offer(job, record["objective"], self._checkpoints.job_model(row.iteration, job))
        ran, waiting = [], [job for job in range(1, row.jobs + 1) if job not in records]
        shared = Lending(self._mark, _KEEP_JOBS_LONGER_THAN_SECONDS) if self._in_memory else None
        while True:
            for outcome in self._pool.run([self._job(row, job, shared=shared) for job in waiting]):
                job = waiting[outcome.index]
                model = self._model_of(row, job, outcome)
                records[job] = self._record(row, job, outcome, model)
                ran.append(records[job])
                self._merger.offer(job, records[job]["objective"], model)
            self._timings.merging()
            if not (waiting := self._merger.finish()):
                break
            self._timings.running_jobs()
            shared = None  # they write files, which cannot be lost again
        self._judge(row, records)
        return ran, *self._merger.mean()

    def _merge_on_workers(
        self, row: Iteration, records: dict[int, Record], parts: int
    ) -> tuple[list[Record], Tensors, Record]:
        checksums = {}
        for outcome in self._pool.run([self._job(row, job, parts=parts) for job in range(1, row.jobs + 1)]):
            job = outcome.index + 1
            records[job] = self._record(row, job, outcome, self._model_of(row, job, outcome))
            checksums[job] = outcome.result["parts"]
        chosen = self._judge(row, records)
        self._timings.merging()
        paths = [self._checkpoints.part(row.iteration, part) for part in range(parts)]
        models = [self._checkpoints.job_model(row.iteration, job) for job in chosen]
        jobs = []
        for part, path in enumerate(paths):
            sums = [checksums[job][part] for job in chosen]
            task = MergePartTask(models=models, checksums=sums, part=part, parts=parts, output=path)
            jobs.append(Job(task.payload(), self._experiment.logs / f"merge.{part}.log"))
        list(self._pool.run(jobs))
        return list(records.values()), *join_parts(paths)

    def _log(self, row: Iteration, job: int) -> Path:
        return self._experiment.logs / f"train.{row.iteration}.{job}.log"

    def _job(self, row: Iteration, job: int, **handover: Any) -> Job:
        task = TrainTask(
            **self._inputs,
            size=self._plan.size(row.iteration),
            model=self._checkpoints.model(row.iteration),
            output=self._checkpoints.job_model(row.iteration, job),
            piece=row.first_piece + job - 1,
            pieces_per_epoch=self._plan.pieces_per_epoch,
            minibatch=row.minibatch,
            jobs=row.jobs,
            progress=row.first_piece / int(self._options.num_epochs * self._plan.pieces_per_epoch),
            learning_rate=row.learning_rate,
            precision=self._precision,
            **handover,
            **self._start,
        )
        return Job(task.payload(), self._log(row, job))

    def _model_of(self, row: Iteration, job: int, outcome: Outcome) -> Path | Lent | None:
        """None if it was in the memory of a worker that has died since."""
        if not (shared := outcome.result.get("shared")):
            return self._checkpoints.job_model(row.iteration, job)
        if not (outbox := self._outboxes.get(shared["address"])):
            return None
        # In the recorder's turn, which by then has taken its checksum.
        give_back = partial(self._recorder.submit, setattr, outbox, "mark", 0)
        return Lent(outbox.tensors, shared["fields"], give_back, outcome.end + _head_start(outcome))

    def _record(self, row: Iteration, job: int, outcome: Outcome, model: Path | Lent | None) -> Record:
        record = {
            "iteration": row.iteration,
            "job": job,
            **{name: getattr(outcome, name) for name in ("slot", "device", "host", "start", "end")},
            "frames": outcome.result["work"],
            **{name: outcome.result[name] for name in _RECORDED_RESULTS if name in outcome.result},
            **{name: getattr(outcome, name) for name in ("attempts", "seconds", "gauges")},
            "precision": self._precision,
        }
        parent = self._parent
        for fallback in sorted(set(record.get("fallbacks", ())) - self._fallbacks):
            self._fallbacks.add(fallback)
            warn(f"on {outcome.device}, {fallback}. Training goes on more slowly.")

        def append() -> None:
            own = outcome.result.get("checksum")
            if isinstance(model, Lent):
                # After the sum too. With early stopping, the slots wait for the records.
                pause = 0 if self._options.early_stopping else 3 * _head_start(outcome)
                time.sleep(min(pause, max(0.0, outcome.end + pause - time.time())))
                own = checksum_of(model.tensors, model.fields)
            append_record(self._experiment.jobs, {**record, "checksum": own, "parent": parent.result()})

        self._recording.append(recorded := self._recorder.submit(append))
        if isinstance(model, Path) and outcome.end - outcome.start > _KEEP_JOBS_LONGER_THAN_SECONDS:
            self._flusher.submit(sync_file, model)
            self._flusher.submit(recorded.result)
            self._flusher.submit(sync_file, self._experiment.jobs)
        return record

    def _judge(self, row: Iteration, records: Mapping[int, Record]) -> list[int]:
        """The jobs to merge. Says which are bad."""
        objectives = {job: records[job]["objective"] for job in sorted(records)}
        bad = find_bad_jobs(objectives)
        if len(bad) == len(objectives):
            raise KorchError(
                f"every job of iteration {row.iteration} diverged: {bad[1]} (see {self._log(row, 1)}). "
                f"The last good model is {self._checkpoints.model(row.iteration)}. To go on from it, lower "
                f"initial_effective_lrate and add stage={row.iteration}."
            )
        for job, reason in bad.items():
            warn(f"iteration {row.iteration}: job {job} is left out of the merge, as {reason}")
        return choose_jobs(objectives, row.merge)

    def _good_objectives(self, records: Mapping[int, Record]) -> list[float]:
        objectives = {job: record["objective"] for job, record in records.items()}
        return [objectives[job] for job in choose_jobs(objectives, "average")]

    def _advance(self, row: Iteration, mean: Tensors, fields: Record) -> None:
        following = row.iteration + 1
        NETWORKS[self._options.model].after_merge(mean)
        self._timings.saving()
        # So a kill loses at most this iteration, and the next may overwrite the mean before this one.
        self._finish_tidying()
        recording, self._recording = self._recording, []
        self._parent = self._recorder.submit(checksum_of, mean, fields)
        saved = self._writer.submit(self._save, following, mean, fields, recording)
        self._tidying = self._flusher.submit(self._tidy, following, saved)
        # The checksum is not waited for: a worker only needs to tell this model from its last.
        self._start = {"parent": secrets.token_hex(8)}
        if self._merger.memory:
            self._start["start"] = SharedModel(self._merger.memory.address, fields)
        # Whether to stop is known once the watcher has been offered the checkpoint.
        if not self._merger.memory or self._options.early_stopping:
            saved.result()
        self._timings.tidying()

    def _save(
        self, iteration: int, mean: Tensors, fields: Record, records: Sequence[Future[None]]
    ) -> set[int]:
        for record in records:
            record.result()
        write_model(self._checkpoints.model(iteration), mean, fields, durable=False)
        OBJECTIVES[self._options.objective].log_progress(self._experiment, iteration, mean, fields)
        return self._watcher.offer(iteration)

    def _tidy(self, newest: int, saved: Future[set[int]]) -> None:
        """Runs beside the next iteration. Nothing is removed until what replaces it is on the disk."""
        watched = saved.result()
        sync_file(self._checkpoints.model(newest))
        self._checkpoints.clean_up(newest, self._options.preserve_model_interval, self._plan.spared | watched)

    def _finish_tidying(self) -> None:
        tidying, self._tidying = self._tidying, None
        if tidying:
            tidying.result()


def _head_start(outcome: Outcome) -> float:
    """Seconds for which work on a job's model leaves the cores and the memory bus to the slots' next jobs."""
    return min(0.06 * (outcome.end - outcome.start), 0.2)
