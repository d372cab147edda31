"""What a run would do and cost, from a sample of its input. It writes only to a temporary directory."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import KorchError
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.features.extract import matrix_shape
from orchestrator.recipe.resolve import ResolvedOptions, needs_download
from orchestrator.registry import OBJECTIVES
from orchestrator.slots.cpus import usable_cores
from orchestrator.slots.inventory import Inventory, UnusableGpusError
from orchestrator.slots.pool import Job, SlotRequest
from orchestrator.stages.pools import open_pool
from orchestrator.staleness.run import Run
from orchestrator.staleness.space import Sizes
from orchestrator.train.advice import Advice, Slots, advise, waves
from orchestrator.train.plan import Amounts, plan_for
from orchestrator.train.tasks import MeasureTask


class Cost(NamedTuple):
    seconds: float
    device: str
    precision: str
    model_bytes: int
    host_bytes: int
    gpu_bytes: int


class Forecast:
    def __init__(self, options: ResolvedOptions, cores: int | None, gpus: int | None) -> None:
        if not OBJECTIVES[options.objective].has_corpus:
            raise KorchError(
                f"a plan is made from a corpus, and objective={options.objective} reads none. "
                "Start the run, and see `korch status` for the time that is left."
            )
        if needs_download(options):
            raise KorchError(
                f"the corpus of recipe {options.recipe} has yet to be downloaded, and a plan changes "
                "nothing. Run the `data` target first, or add corpus=DIR."
            )
        self._run = run = Run(options, None if gpus else usable_cores(), gpus)
        self.fit, self._gpus = run.fit, gpus
        self._options = options = run.options
        self._sizes = Sizes(run)
        train = run.inputs.sets[TRAIN]
        self.copies = copies = 1 if train[0].features else len(options.speeds)
        self.amounts = Amounts(
            len(train) * copies, self._sizes.frames(TRAIN), 0 if options.dev else self._sizes.frames(DEV)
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
        sizes = self._sizes.written_by(self._run.steps)
        if cost:
            models = self.plan.most_models_on_disk(self._options.preserve_model_interval)
            sizes["checkpoints"] = cost.model_bytes * models
        return {use: sizes[use] for use in ("features", "egs", "checkpoints", "decoding") if use in sizes}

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
            if self._sizes.egs.write:
                self._sizes.egs.write(Path(folder))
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
        ivector_dim = self._sizes.egs.ivector_dim
        return MeasureTask(
            options=self._options,
            egs=egs,
            size=self.plan.size(iteration),
            utterances=self.amounts.utterances,
            frames=self.amounts.frames,
            frames_per_job=self.plan.frames // self.plan.pieces_per_epoch,
            feature_dim=dim + ivector_dim,
            ivector_dim=ivector_dim,
            units=self._sizes.egs.units,
        )


def _count_gpus(*, optional: bool) -> int:
    try:
        return len(Inventory().visible)
    except UnusableGpusError:
        if optional:
            return 0
        raise
