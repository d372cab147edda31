"""A plain loop over Kaldi's programs, which calls them as train_multisplice_accel2.sh does.

It leaves out that script's diagnostics, pauses and run.pl, which would only cost Kaldi time.
"""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.an4_nnet2 import ALI, ALIGNMENTS, Recipe, features
from orchestrator.objectives.nnet2.splicing import needed_times, parse_splice_indexes
from orchestrator.options import Options
from orchestrator.train.plan import TrainingPlan
from orchestrator.train.schedule import Iteration

EXP = Path("exp/kaldi")
POSTERIORS = f"ali-to-pdf {ALI}/final.mdl {ALIGNMENTS} ark:- | ali-to-post ark:- ark:-"
FEATURE_DIM = 40
PRIOR_JOBS = 10


class KaldiTraining:
    def __init__(self, recipe: Recipe, options: Options, plan: TrainingPlan, cores: int) -> None:
        self._recipe, self._options, self._plan, self._cores = recipe, options, plan, cores
        splices = parse_splice_indexes(options.splice_indexes)
        self._splices = {layer: splices.get(layer, [0]) for layer in range(options.num_hidden_layers)}
        self._archives = -(-plan.pieces_per_epoch // options.frames_per_eg)
        times = needed_times(list(self._splices.values()), 1)[0]
        self._context = f"--left-context={-times[0]} --right-context={times[-1]}"
        self._threads = ThreadPoolExecutor(cores)

    def run(self) -> None:
        """Leaves each iteration's model, and `final.mdl`."""
        self.prepare()
        for row in self._plan.schedule:
            self.iterate(row)
        self._combine()
        self._adjust_priors()

    def prepare(self) -> None:
        EXP.mkdir()
        lines = Path("data/train/feats.scp").read_text().splitlines(keepends=True)
        for part in range(self._cores):
            Path(f"data/train/{part}.scp").write_text("".join(lines[part :: self._cores]))
        Path("data/train/subset.scp").write_text("".join(lines[::3]))
        self._estimate_lda()
        self._make_egs()
        self._initialise()

    def _together(self, lines: Iterable[str]) -> list[str]:
        return list(self._threads.map(self._recipe.run, lines))

    def _estimate_lda(self) -> None:
        splice = f"splice-feats --left-context={-self._splices[0][0]} --right-context={self._splices[0][-1]}"
        self._together(
            f"ali-to-post {ALIGNMENTS} ark:- | "
            f"weight-silence-post 0 $(cat data/lang/phones/silence.csl) {ALI}/final.mdl ark:- ark:- | "
            f"acc-lda --rand-prune=4 {ALI}/final.mdl "
            f"'ark:{features('train', f'{part}.scp')} {splice} ark:- ark:- |' ark:- {EXP}/{part}.acc"
            for part in range(self._cores)
        )
        factor = self._options.within_class_factor
        self._recipe.run(
            f"nnet-get-feature-transform --within-class-factor={factor} {EXP}/lda.mat {EXP}/*.acc"
        )

    def _make_egs(self) -> None:
        def egs(listing: str, labels: int) -> str:
            rows = f"'ark:{features('train', listing)}'"
            return f"{POSTERIORS} | nnet-get-egs {self._context} --num-frames={labels} {rows} ark:- ark:-"

        archives = range(self._archives)
        self._together(
            f"{egs(f'{part}.scp', self._options.frames_per_eg)} | nnet-copy-egs ark:- "
            + " ".join(f"ark:{EXP}/{archive}.{part}.part" for archive in archives)
            for part in range(self._cores)
        )
        subset = f"{egs('subset.scp', 1)} | nnet-subset-egs --n=10000 ark:- ark:{EXP}/combine.egs"
        shuffles = (
            f"cat {EXP}/{archive}.*.part | nnet-shuffle-egs --srand={archive} ark:- ark:{EXP}/{archive}.egs"
            for archive in archives
        )
        self._together([subset, *shuffles])

    def _affine(self, inputs: int, outputs: int, deviation: float, bias_deviation: float) -> str:
        options = self._options
        return (
            f"AffineComponentPreconditionedOnline input-dim={inputs} output-dim={outputs} "
            f"alpha={options.alpha} num-samples-history={options.num_samples_history} "
            f"update-period={options.update_period} max-change-per-sample={options.max_change_per_sample} "
            f"rank-in={options.precondition_rank_in} rank-out={options.precondition_rank_out} "
            f"param-stddev={deviation} bias-stddev={bias_deviation}"
        )

    def _layer(self, number: int) -> list[str]:
        wide, narrow = self._options.pnorm_input_dim, self._options.pnorm_output_dim
        dim, offsets = narrow if number else FEATURE_DIM, self._splices[number]
        return [
            f"SpliceComponent input-dim={dim} context={':'.join(map(str, offsets))}",
            *([] if number else [f"FixedAffineComponent matrix={EXP}/lda.mat"]),
            self._affine(dim * len(offsets), wide, wide**-0.5, self._options.bias_stddev),
            f"PnormComponent input-dim={wide} output-dim={narrow} p=2",
            f"NormalizeComponent dim={narrow}",
        ]

    def _initialise(self) -> None:
        counts = np.bincount(np.concatenate(list(self._recipe.pdfs.values())))
        scales = (counts + 0.01 * counts.mean()) ** self._options.presoftmax_prior_scale_power
        (EXP / "scales").write_text(f"[ {' '.join(map(str, scales / scales.mean()))} ]\n")
        output = [
            self._affine(self._options.pnorm_output_dim, len(counts), 0, 0),
            f"FixedScaleComponent scales={EXP}/scales",
            f"SoftmaxComponent dim={len(counts)}",
        ]
        for number in self._splices:
            (EXP / f"{number}.config").write_text("\n".join(self._layer(number) + ([] if number else output)))
        self._recipe.run(
            f"nnet-am-init {ALI}/tree data/lang/topo 'nnet-init {EXP}/0.config - |' - | "
            f"nnet-train-transitions - {ALIGNMENTS} {EXP}/0.mdl"
        )

    def iterate(self, row: Iteration) -> list[float]:
        """Returns the jobs' objectives."""
        number, model = row.iteration, f"{EXP}/{row.iteration}.mdl"
        start = f"nnet-am-copy --learning-rate={row.learning_rate}"
        if number and self._plan.size(number)["layers"] > self._plan.size(number - 1)["layers"]:
            layer = self._plan.size(number)["layers"] - 1
            insertion = f"nnet-insert --insert-at={4 * layer + 1} {model} - -"
            start = f"nnet-init --srand={number} {EXP}/{layer}.config - | {insertion} | {start} - - |"
        else:
            start = f"{start} {model} - |"

        def job(piece: int, output: str) -> str:
            frame, archive = divmod(piece % self._plan.pieces_per_epoch, self._archives)
            egs = (
                f"nnet-copy-egs --frame={frame} ark:{EXP}/{archive}.egs ark:- | "
                f"nnet-shuffle-egs --buffer-size=5000 --srand={number} ark:- ark:- |"
            )
            flags = f"--minibatch-size={row.minibatch} --srand={number}"
            return f"nnet-train-simple {flags} '{start}' 'ark,bg:{egs}' {output} 2>&1"

        outputs = [f"{EXP}/job.{job}" for job in range(row.jobs)]
        logs = self._together(job(piece, output) for piece, output in enumerate(outputs, row.first_piece))
        objectives = [float(re.findall(r"log-prob-per-frame=(\S+)", log)[-1]) for log in logs]
        if row.merge == "pick":
            Path(outputs[np.argmax(objectives)]).rename(f"{EXP}/{number + 1}.mdl")
        else:
            self._recipe.run(f"nnet-am-average {' '.join(outputs)} {EXP}/{number + 1}.mdl")
        return objectives

    def _combine(self) -> None:
        models = " ".join(f"{EXP}/{number}.mdl" for number in self._plan.late)
        self._recipe.run(
            "nnet-combine-fast --initial-model=100000 --num-lbfgs-iters=40 --use-gpu=no --minibatch-size=512 "
            f"--num-threads={self._cores} {models} ark:{EXP}/combine.egs - | "
            f"nnet-normalize-stddev - {EXP}/combined.mdl"
        )

    def _adjust_priors(self) -> None:
        labels = self._options.prior_subset_size // PRIOR_JOBS
        self._together(
            f"nnet-copy-egs --frame=random --srand={job} ark:{EXP}/0.egs ark:- | "
            f"nnet-subset-egs --srand={job} --n={labels} ark:- ark:- | "
            f"nnet-compute-from-egs 'nnet-to-raw-nnet {EXP}/combined.mdl - |' ark:- ark:- | "
            f"matrix-sum-rows ark:- ark:- | vector-sum ark:- {EXP}/{job}.vec"
            for job in range(PRIOR_JOBS)
        )
        self._recipe.run(
            f"vector-sum {EXP}/*.vec {EXP}/sum && "
            f"nnet-adjust-priors {EXP}/combined.mdl {EXP}/sum {EXP}/final.mdl"
        )
