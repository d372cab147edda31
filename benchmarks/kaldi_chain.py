"""One job of `korch chain` beside nnet3-chain-train: Mini LibriSpeech's tdnn1k network, on AN4's egs.

usage: python -m benchmarks.kaldi_chain [REPEATS]

Both start from one model, and read, shuffle and train on one archive, on one thread. The time is CPU time.
nnet3-chain-compute-prob then gives both models' objective on 30 held-out utterances.

korch trains the start model for one job, which is not timed. The first steps from a fresh network are
chaotic, and a worker starts only once in a run.
"""

import os
import re
import shutil
import statistics
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.harness import (
    Comparison,
    Lacking,
    alternate,
    kaldi_environment,
    run_benchmark,
    shared_data,
)
from orchestrator.experiment.model_file import read_model
from orchestrator.kaldi.nnet3.cegs import read_entries
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.weights import with_tensors
from orchestrator.options import Options
from orchestrator.runtime.cpu import tune_for_cpu
from orchestrator.runtime.device import Device
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext
from orchestrator.train import job
from orchestrator.train.tasks import InitTask, TrainTask
from tests.objectives.nnet3.networks import make_egs, run, tdnnf
from tests.objectives.nnet3.recipe import write_egs

MINIBATCH, RATE = 64, 0.001
CHAIN_FLAGS = "--xent-regularize=0.1 --leaky-hmm-coefficient=0.1"


class _SilentContext(JobContext):
    def log(self, line: str) -> None:
        pass


class Jobs:
    def __init__(self, directory: Path) -> None:
        shared, self._directory = shared_data(), directory
        if not (tdnn := shared / "kaldi-chain-an4/exp/chain/tdnn").is_dir():
            raise Lacking("needs kaldi-chain-an4 in the test data")
        self._run = partial(run, directory=directory, environment=kaldi_environment())
        make_egs(shared, directory / "all.cegs", kaldi_environment(), 30, "140,100,160", constrained=True)
        (directory / "config").write_text(tdnnf(tdnn / "configs/idct.mat"))
        shutil.copy(tdnn / "den.fst", directory)
        self._run(f"""mkdir -p egs/info; echo 1 >egs/info/num_archives
            nnet3-init config - | nnet3-am-init {tdnn}/0.trans_mdl - 0.mdl""")
        held_out = set((tdnn / "egs/valid_uttlist").read_text().split())
        entries = list(read_entries(directory / "all.cegs"))
        for name, is_valid in ("egs/cegs.1.ark", False), ("valid", True):
            own = (each for each in entries if (each.key.rpartition("-")[0] in held_out) == is_valid)
            write_egs(own, directory / name)
        self._worker, self._seeds = WorkerState(Device("cpu")), count()
        tune_for_cpu()

    def has_bf16(self) -> bool:
        return self._worker.device.fastest_precision() == "bf16"

    def warm_up(self, precision: str) -> float:
        """Trains the model that all start from, and gives its held-out objective."""
        _, objective = self.in_korch(precision)
        (self._directory / "end.mdl").replace(self._directory / "0.mdl")
        return objective

    def in_korch(self, precision: str) -> tuple[float, float]:
        """Frames a CPU-second, and the held-out objective."""
        own, seed, context = self._directory.joinpath, next(self._seeds), _SilentContext()
        settings = {"xent_regularize": 0.1, "leaky_hmm_coefficient": 0.1, "seed": seed}
        options = Options(objective="nnet3", exp=own(), num_chunk_per_minibatch=MINIBATCH, **settings)
        places = {"options": options, "egs": own("egs"), "features": own("none")}
        job.initialise(self._worker, InitTask(**places, output=own("start")), context)
        row = {"learning_rate": RATE, "minibatch": MINIBATCH, "pieces_per_epoch": 3, "progress": 0.5}
        files = {"model": own("start"), "output": own("end"), "parent": str(seed)}
        began = time.process_time()
        result = job.train(self._worker, TrainTask(**places, **row, **files, precision=precision), context)
        seconds = time.process_time() - began
        trained = with_tensors(read_nnet3(own("0.mdl")), read_model(own("end")).tensors)
        own("end.mdl").write_bytes(trained.encode())
        return result["work"] / seconds, self._held_out("end.mdl")

    def in_kaldi(self) -> tuple[float, float]:
        seed, began = next(self._seeds), sum(os.times()[2:4])
        log = self._run(f"""nnet3-chain-copy-egs --frame-shift=1 ark:egs/cegs.1.ark ark:- |
            nnet3-chain-shuffle-egs --buffer-size=5000 --srand={seed} ark:- ark:- |
            nnet3-chain-merge-egs --minibatch-size={MINIBATCH} ark:- ark:- |
            nnet3-chain-train --use-gpu=no {CHAIN_FLAGS} --srand={seed} \
              "nnet3-am-copy --raw=true --learning-rate={RATE} 0.mdl - |" den.fst ark:- end.raw 2>&1""")
        seconds = sum(os.times()[2:4]) - began
        outputs = re.findall(r"Overall average objective function for 'output' is \S+ over (\d+)", log)[0]
        return 3 * int(outputs) / seconds, self._held_out("end.raw")

    def _held_out(self, model: str) -> float:
        log = self._run(f"""nnet3-chain-merge-egs --minibatch-size=1:64 ark:valid ark:- |
            nnet3-chain-compute-prob {CHAIN_FLAGS} {model} den.fst ark:- 2>&1""")
        return float(re.findall(r"Overall log-probability for 'output' is (\S+)", log)[0])


def main(repeats: int = 3) -> Comparison:
    with tempfile.TemporaryDirectory(prefix="korch-") as scratch:
        jobs = Jobs(Path(scratch))
        precisions = ["bf16", "fp32"] if jobs.has_bf16() else ["fp32"]
        details = {"held-out objective at the start": f"{jobs.warm_up(precisions[0]):.4f}"}
        contestants = {f"korch, {each}": partial(jobs.in_korch, each) for each in precisions}
        names = [*contestants, "nnet3-chain-train"]
        results = dict(zip(names, alternate(repeats, *contestants.values(), jobs.in_kaldi), strict=True))
    speeds = {name: [speed for speed, _ in runs] for name, runs in results.items()}
    for name, runs in results.items():
        objectives = [round(objective, 4) for _, objective in runs]
        details[f"held-out objective, {name}"] = (
            f"{statistics.fmean(objectives):.4f}, the mean of {objectives}"
        )
    target = 3 if "bf16" in precisions else 1.5
    return Comparison("frames a CPU-second", speeds, more_is_better=True, target=target, details=details)


if __name__ == "__main__":
    run_benchmark(main)
