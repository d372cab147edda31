"""train.py's stages -6 to -1, which make den.fst, the egs and 0.mdl with the recipe's own Kaldi.

A stage is passed over if its commands and inputs are those of the last time, and its results are there. So
the command that began a run also carries it on.
"""

import shlex
import shutil
import subprocess
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.base.files import atomic_writer, read_record_or_empty, write_record
from orchestrator.corpus.lines import read_lines
from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.digests import Digests, digest_lines
from orchestrator.experiment.paths import Experiment
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.nodes import OUTPUT
from orchestrator.kaldi.transitions import read_transition_model
from orchestrator.objectives.nnet3.inputs import DEN_FST, FIRST_MODEL, ChainEgs
from orchestrator.slots.joblog import excerpt

FORMAT_VERSION = 1
EGS_STAGE, _USUAL_STAGE = -3, -4

_GET_EGS = "steps/nnet3/chain/get_egs.sh"
# As Kaldi's scripts find Kaldi's programs.
_WITH_PATH = ["bash", "-c", '[ ! -f path.sh ] || . ./path.sh; "$@"', "korch"]


@dataclass(frozen=True)
class _Stage:
    number: int
    title: str
    settings: Sequence[object]
    inputs: Sequence[Path]
    outputs: Sequence[Path]
    programs: Sequence[str]
    work: Callable[[], None]


def _record_of(directory: Path) -> Path:
    return Experiment(directory).stamps / "kaldi_stages.json"


def default_stage(directory: Path) -> int:
    """That of train.py for a new run. One that has begun keeps the files that were brought to it."""
    done = [int(number) for number in read_record_or_empty(_record_of(directory), FORMAT_VERSION)]
    return min(done, default=0 if Experiment(directory).config.exists() else _USUAL_STAGE)


class KaldiStages:
    def __init__(self, given: Namespace) -> None:
        """`given` has train.py's options, by the last part of their names."""
        self._given, self._dir = given, Path(given.dir)
        self._egs = ChainEgs(Path(given.egs_dir) if given.egs_dir else self._dir / "egs")
        self._record = _record_of(self._dir)

    def made_egs(self) -> bool:
        done = read_record_or_empty(self._record, FORMAT_VERSION)
        return not self._given.egs_dir and str(EGS_STAGE) in done

    def run(self, *, retrains: bool) -> None:
        stages = [stage for stage in self._stages() if stage.number >= self._given.stage]
        products = {path for stage in stages for path in stage.outputs}
        for missing in (path for each in stages for path in each.inputs if path not in products):
            if not missing.exists():
                advice = "Make it with --stage -6" if missing.parent == self._dir else "Check the path"
                raise InputError(missing, None, f"no such file. {advice}.")
        done = read_record_or_empty(self._record, FORMAT_VERSION)
        digests = Digests(self._record.with_suffix(".digests"))

        def fingerprint(stage: _Stage) -> str:
            return digest_lines([*stage.settings, *digests.of(stage.inputs).values()])

        def stands(stage: _Stage) -> bool:
            is_there = all(path.exists() for path in (*stage.inputs, *stage.outputs))
            return is_there and done.get(str(stage.number)) == fingerprint(stage)

        # Archives that were removed after training are needed only to train again.
        retrains = retrains or not (Experiment(self._dir).kaldi_model.exists() and all(map(stands, stages)))
        if retrains and self.made_egs() and not self._has_archives():
            del done[str(EGS_STAGE)]
        outdated = [stage.number for stage in stages if not stands(stage)]
        self._require(
            [name for stage in stages if outdated and stage.number >= outdated[0] for name in stage.programs]
        )
        for stage in stages:
            if not stands(stage):
                say(f"stage {stage.number}: {stage.title}")
                done[str(stage.number)] = "begun"
                write_record(self._record, FORMAT_VERSION, done)
                stage.work()
                done[str(stage.number)] = fingerprint(stage)
                write_record(self._record, FORMAT_VERSION, done)
        digests.save()
        for name in ("phones.txt", "num_jobs", "tree") if self._given.tree_dir else ():
            # The tree is that of the egs, which stage -5 or the recipe has put there.
            if (source := Path(self._given.tree_dir, name)).is_file() and not (self._dir / name).exists():
                shutil.copyfile(source, self._dir / name)

    def _has_archives(self) -> bool:
        is_counted = (self._egs.directory / "info/num_archives").exists()
        return is_counted and all(map(Path.exists, self._egs.archives()))

    def _stages(self) -> Iterator[_Stage]:
        given, own, tree = self._given, self._dir.joinpath, Path(self._given.tree_dir or "--tree-dir")
        alignments = [tree / "ali.1.gz", *sorted(set(tree.glob("ali.*.gz")) - {tree / "ali.1.gz"})]
        estimate = ["gunzip", "-c", *alignments, "|"]
        estimate += ["ali-to-phones", tree / "final.mdl", "ark:-", "ark:-", "|"]
        estimate += ["chain-est-phone-lm", *shlex.split(given.lm_opts or ""), "ark:-", own("phone_lm.fst")]
        yield _Stage(
            -6,
            "the phone language model",
            [given.lm_opts],
            [*alignments, tree / "final.mdl"],
            [own("phone_lm.fst")],
            ["ali-to-phones", "chain-est-phone-lm"],
            partial(self._launch, "make_phone_lm", *estimate),
        )
        graphs = [own(name) for name in ("tree", "0.trans_mdl", DEN_FST, "normalization.fst")]
        inputs = [tree / "tree", tree / "final.mdl", own("phone_lm.fst")]
        yield _Stage(
            -5, "the denominator graph", [], inputs, graphs, ["chain-make-den-fst"], self._make_den_fst
        )
        has_lda = own("configs/init.config").exists() and not given.input_model
        if has_lda:
            config, network = own("configs/init.config"), own("init.raw")
            work = partial(self._launch, "nnet_init", "nnet3-init", "--srand=-2", config, network)
            yield _Stage(-4, "the network before the LDA", [], [config], [network], ["nnet3-init"], work)
        if not given.egs_dir and given.stage <= EGS_STAGE:
            yield self._egs_stage()
        if has_lda:
            settings = [given.rand_prune, given.max_lda_jobs]
            inputs = [own("init.raw"), self._egs.directory / "combine.cegs"]
            programs = ["nnet3-chain-acc-lda-stats"]
            yield _Stage(-2, "the LDA", settings, inputs, [own("lda.mat")], programs, self._estimate_lda)
        if given.input_model:
            inputs = [Path(given.input_model)]
        else:
            inputs = [own("configs/final.config"), *[own("init.raw"), own("lda.mat")] * has_lda]
        programs, inputs = [] if given.input_model else ["nnet3-init"], [*inputs, own("0.trans_mdl")]
        work = partial(self._make_first_model, has_lda)
        yield _Stage(-1, "the first model", [], inputs, [own(FIRST_MODEL)], programs, work)

    def _egs_stage(self) -> _Stage:
        given, half = self._given, self._given.frame_subsampling_factor // 2
        if not (given.feat_dir and given.lat_dir):
            raise KorchError("the egs are made from --feat-dir and --lat-dir. Add those, or give --egs.dir.")
        left, right = self._context()
        initial, final = given.chunk_left_context_initial, given.chunk_right_context_final
        flags = {
            "cmvn-opts": given.cmvn_opts or "",
            "online-ivector-dir": given.online_ivector_dir or "",
            "left-context": left + given.chunk_left_context + half,
            "right-context": right + given.chunk_right_context + half,
            "left-context-initial": left + initial + half if initial >= 0 else -1,
            "right-context-final": right + final + half if final >= 0 else -1,
            "left-tolerance": given.left_tolerance,
            "right-tolerance": given.right_tolerance,
            "frame-subsampling-factor": given.frame_subsampling_factor,
            "alignment-subsampling-factor": given.alignment_subsampling_factor,
            "frames-per-iter": given.frames_per_iter,
            "frames-per-eg": given.chunk_width,
            "srand": given.srand,
        }
        settings = [
            *shlex.split(given.egs_opts or ""),
            *(word for name in flags for word in (f"--{name}", flags[name])),
        ]
        command = [_GET_EGS, *settings, "--cmd", given.egs_cmd or given.cmd, "--stage", given.egs_stage]
        command += [given.feat_dir, self._dir, given.lat_dir, self._egs.directory]
        lattices = Path(given.lat_dir)
        inputs = [Path(given.feat_dir, "feats.scp"), lattices / "final.mdl", lattices / "lat.1.gz"]
        inputs += [*sorted(lattices.glob("lat.*.gz")), self._dir / "tree", self._dir / "normalization.fst"]
        if given.online_ivector_dir:
            inputs += [Path(given.online_ivector_dir, "ivector_online.scp")]
            inputs += Path(given.online_ivector_dir).glob("final.ie.id")
        outputs, programs = [self._egs.directory / "combine.cegs"], [_GET_EGS, "nnet3-chain-get-egs"]
        return _Stage(EGS_STAGE, "the egs", settings, inputs, outputs, programs, partial(_run, command))

    def _context(self) -> tuple[int, int]:
        if self._given.input_model:
            return read_nnet3(Path(self._given.input_model)).context
        path = self._dir / "configs/vars"
        values = {name: value for _, line in read_lines(path) for name, _, value in [line.partition("=")]}
        try:
            return int(values["model_left_context"]), int(values["model_right_context"])
        except (KeyError, ValueError):
            raise InputError(
                path, None, "it lacks the model's context. Run xconfig_to_configs.py again."
            ) from None

    def _make_den_fst(self) -> None:
        tree, own = Path(self._given.tree_dir), self._dir.joinpath
        for name in ("tree", "phones.txt"):
            if (tree / name).exists():
                shutil.copyfile(tree / name, own(name))
        own("0.trans_mdl").write_bytes(b"\0B" + read_transition_model(tree / "final.mdl").encode())
        files = map(own, ("tree", "0.trans_mdl", "phone_lm.fst", DEN_FST, "normalization.fst"))
        self._launch("make_den_fst", "chain-make-den-fst", *files)

    def _estimate_lda(self) -> None:
        own, jobs = self._dir.joinpath, min(self._egs.info("num_archives"), self._given.max_lda_jobs)
        accumulate = ["nnet3-chain-acc-lda-stats", f"--rand-prune={self._given.rand_prune}", own("init.raw")]
        accumulate += [f"ark:{self._egs.directory}/cegs.JOB.ark", own("JOB.lda_stats")]
        self._launch("get_lda_stats.JOB", *accumulate, jobs=jobs)
        parts = [own(f"{job + 1}.lda_stats") for job in range(jobs)]
        self._launch("sum_transform_stats", "sum-lda-accs", own("lda_stats"), *parts)
        self._launch("get_transform", "nnet-get-feature-transform", own("lda.mat"), own("lda_stats"))
        for path in (*parts, own("configs/lda.mat")):
            path.unlink(missing_ok=True)
        own("configs/lda.mat").symlink_to("../lda.mat")

    def _make_first_model(self, has_lda: bool) -> None:
        """An input model may be raw or whole. It gets this run's transition model."""
        own = self._dir.joinpath
        source = Path(self._given.input_model or own("0.raw"))
        if not self._given.input_model:
            sources = [*[own("init.raw")] * has_lda, own("configs/final.config")]
            self._launch("init_network", "nnet3-init", "--srand=-1", *sources, source)
        model, transitions = read_nnet3(source), read_transition_model(own("0.trans_mdl"))
        if model.nodes[OUTPUT].dim != transitions.num_pdfs:
            problem = (
                f"it has {model.nodes[OUTPUT].dim} outputs, and the tree has {transitions.num_pdfs} pdfs"
            )
            raise InputError(source, None, f"{problem}. Give the network an output layer of that size.")
        if model.transitions and not model.transitions.has_tree_of(transitions):
            raise InputError(source, None, "it was trained for another tree. Give its own as --tree-dir.")
        with atomic_writer(own(FIRST_MODEL)) as stream:
            stream.write(replace(model, transitions=transitions, priors=model.priors[:0]).encode())

    def _launch(self, name: str, *words: object, jobs: int = 0) -> None:
        log = Experiment(self._dir).logs / f"{name}.log"
        command = [*shlex.split(self._given.cmd), *[f"JOB=1:{jobs}"] * bool(jobs), log, *words]
        _run(command, log.with_name(log.name.replace("JOB", "1")))

    def _require(self, programs: Sequence[str]) -> None:
        for name in [*programs, *shlex.split(self._given.cmd)[: bool(programs)]]:
            if subprocess.run([*_WITH_PATH, "command", "-v", name], capture_output=True).returncode:
                raise KorchError(
                    f"the stages before 0 need {name}, which is not here or on the PATH that path.sh sets. "
                    "Run this in a Kaldi recipe's directory, or bring 0.mdl, den.fst and the egs, "
                    "and give --stage 0."
                )


def _run(command: Sequence[object], log: Path | None = None) -> None:
    words = list(map(str, command))
    if subprocess.run([*_WITH_PATH, *words]).returncode:
        cause = excerpt(log, 8) if log else "Its messages are above."
        raise KorchError(f"this command of Kaldi's failed: {shlex.join(words)[:400]}\n{cause}")
