"""What a run would do and cost, from a sample of its input. It writes only to a temporary directory."""

import shutil
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.corpus.audio import estimate_seconds
from orchestrator.corpus.sampling import sampled_sum
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.features.extract import estimate_bytes, matrix_shape
from orchestrator.recipe.resolve import ResolvedOptions, needs_download
from orchestrator.registry import OBJECTIVES
from orchestrator.slots.cpus import usable_cores
from orchestrator.slots.inventory import Inventory, UnusableGpusError
from orchestrator.slots.pool import Job, SlotRequest
from orchestrator.stages.pools import open_pool
from orchestrator.staleness.run import Run
from orchestrator.train.advice import Advice, Slots, advise, waves
from orchestrator.train.plan import Amounts, plan_for
from orchestrator.train.tasks import MeasureTask

if TYPE_CHECKING:
    from orchestrator.objectives import Rehearsal

_FLOAT_BYTES = 4


class Cost(NamedTuple):
    seconds: float
    device: str
    precision: str
    model_bytes: int
    host_bytes: int
    gpu_bytes: int


class Forecast:
    def __init__(self, options: ResolvedOptions, cores: int | None, gpus: int | None) -> None:
        if needs_download(options):
            raise KorchError(
                f"the corpus of recipe {options.recipe} has yet to be downloaded, and a plan changes "
                "nothing. Run the `data` target first, or add corpus=DIR."
            )
        self._run = run = Run(options)
        self.fit, self._gpus = run.fit, gpus
        self._options = options = run.options
        self._frames = {name: self._estimate_frames(name, each) for name, each in run.inputs.sets.items()}
        train = run.inputs.sets[TRAIN]
        self.copies = copies = 1 if train[0].features else len(options.speeds)
        self.amounts = Amounts(
            len(train) * copies, self._frames[TRAIN], 0 if options.dev else self._frames[DEV]
        )
        self.plan = plan_for(options, self.amounts)

        on_cpu = options.use_gpu == "no" or gpus == 0
        visible = 0 if on_cpu else _count_gpus(optional=options.use_gpu == "optional")
        cpu_slots = Slots(min(cores or usable_cores(), usable_cores()), "CPU core")
        self.slots_here = Slots(min(gpus or visible, visible), "GPU") if visible else cpu_slots
        self.slots = Slots(gpus, "GPU") if gpus and not on_cpu else self.slots_here
        """Those that were asked for, which may be another machine's."""

    def advise(self, slots: Slots) -> list[Advice]:
        return advise(self._options, self.amounts, slots)

    def objections(self) -> list[str]:
        """Why a run would refuse these options for an experiment that exists."""
        try:
            if self._run.experiment.stamps.is_dir():
                self._run.survey()
        except KorchError as error:
            return [f"a run would stop, as {error}"]
        return []

    def disk(self, cost: Cost | None) -> dict[str, int]:
        """Bytes at the fullest moment, by their use."""
        options, run = self._options, self._run
        own = [name for name in run.inputs.sets if not (options.egs_dir and name in (TRAIN, DEV))]
        sizes = {
            "features": sum(
                estimate_bytes(run.inputs.sets[name], run.feature_config, options.speeds_of(name))
                for name in own
            )
        }
        if self._rehearsal.label_bytes and not options.egs_dir:
            sizes["egs"] = self._rehearsal.label_bytes * (self._frames[TRAIN] + self._frames[DEV])
        if cost:
            sizes["checkpoints"] = cost.model_bytes * self.plan.most_models_on_disk(
                options.preserve_model_interval
            )
        if decoded := run.outline.scored(options):
            outputs = sum(self._frames[name] for name in decoded) // options.frame_subsampling_factor
            sizes["decoding"] = outputs * self._rehearsal.units * _FLOAT_BYTES
        return sizes

    def free_bytes(self) -> int:
        root = self._run.experiment.root.absolute()
        return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free

    def measure(self) -> Cost:
        """On one slot, at the network's last size and at that before it."""
        plan, options = self.plan, self._options
        last = len(plan.schedule) - 1
        turn = max(plan.growth, default=0)
        settings = options.model_dump(include={"use_gpu", "hang_timeout"})
        request = SlotRequest(self._gpus and 1, 1, label="korch plan", announce=False, **settings)
        with (
            tempfile.TemporaryDirectory(prefix="korch-") as folder,
            open_pool(Experiment(Path(folder)), "plan", request, None) as pool,
        ):
            if self._rehearsal.write:
                self._rehearsal.write(Path(folder))
            outcomes = [
                outcome
                for iteration in ([turn - 1, last] if turn else [last])
                for outcome in list(
                    pool.run([Job(self._task(Path(folder), iteration).payload(), Path(folder, "job.log"))])
                )
            ]
        seconds = 0.0
        for row, rounds in zip(plan.schedule, waves(plan.schedule, self.slots.number), strict=True):
            job = outcomes[0 if row.iteration < turn else -1].result
            # A job copies its model in and out, and the last wave's are added up while the slots wait.
            seconds += rounds * (job["step_seconds"] + 2 * job["copy_seconds"])
            seconds += (min(row.jobs, self.slots.number) + 1) * job["copy_seconds"]
        final = outcomes[-1]
        device = "CPU core" if final.device == "cpu" else "GPU"
        return Cost(seconds, device, *(final.result[name] for name in Cost._fields[2:]))

    def _task(self, egs: Path, iteration: int) -> MeasureTask:
        run = self._run
        first = run.inputs.sets[TRAIN][0]
        dim = matrix_shape(first.features, first)[1] if first.features else run.feature_config.dim
        ivector_dim = self._rehearsal.ivector_dim
        return MeasureTask(
            options=self._options,
            egs=egs,
            size=self.plan.size(iteration),
            utterances=self.amounts.utterances,
            frames=self.amounts.frames,
            frames_per_job=self.plan.frames // self.plan.pieces_per_epoch,
            feature_dim=dim + ivector_dim,
            ivector_dim=ivector_dim,
            units=self._rehearsal.units,
        )

    @cached_property
    def _rehearsal(self) -> "Rehearsal":
        return OBJECTIVES[self._options.objective].rehearsal(self._run)

    def _estimate_frames(self, name: str, utterances: Sequence[Utterance]) -> int:
        config = self._run.feature_config
        # A frame needs a whole window, so an utterance has a few less than its duration would hold.
        lost = (
            float(config["frame-length"]) / float(config["frame-shift"]) - 0.5 if config["snip-edges"] else 0
        )

        def frames(each: Utterance) -> float:
            if each.features:
                return matrix_shape(each.features, each)[0]
            whole = estimate_seconds(each) / config.frame_shift_seconds
            return sum(max(0, whole / speed - lost) for speed in self._options.speeds_of(name))

        return round(sampled_sum(frames, utterances))


def _count_gpus(*, optional: bool) -> int:
    try:
        return len(Inventory().visible)
    except UnusableGpusError:
        if optional:
            return 0
        raise
