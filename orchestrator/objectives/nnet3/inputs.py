"""What Kaldi's early stages leave for training: 0.mdl, den.fst and the egs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.digests import Digests, digest_lines
from orchestrator.experiment.paths import Experiment
from orchestrator.kaldi.nnet3.acceptors import read_den_fst
from orchestrator.kaldi.nnet3.cegs import parse_example, read_entries
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.nodes import INPUT, OUTPUT, XENT
from orchestrator.objectives import Sources
from orchestrator.objectives.nnet3 import Nnet3Options
from orchestrator.options import Options
from orchestrator.stages import facts
from orchestrator.train.plan import Amounts

FIRST_MODEL, DEN_FST = "0.mdl", "den.fst"
VALID, TRAIN_SUBSET, COMBINATION = "valid_diagnostic.cegs", "train_diagnostic.cegs", "combine.cegs"


@dataclass(frozen=True)
class ChainEgs:
    directory: Path

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(Nnet3Options.of(options).cegs_dir or options.exp / "egs")

    def info(self, name: str) -> int:
        path = self.directory / "info" / name
        try:
            return int(path.read_text())
        except (FileNotFoundError, ValueError):
            problem = "get_egs.sh writes a number here, and there is none. Make the egs with --stage -3"
            raise InputError(path, None, f"{problem}, or give --egs.dir.") from None

    def archives(self) -> list[Path]:
        return [self.directory / f"cegs.{number + 1}.ark" for number in range(self.info("num_archives"))]

    def amounts(self) -> Amounts:
        """An archive counts as an utterance."""
        return Amounts(self.info("num_archives"), self.info("num_frames"))

    def identifying_files(self) -> list[Path]:
        """The archives are too large to read for this, and may be removed after training."""
        return [
            *sorted(self.directory.glob("info/*")),
            *(self.directory / name for name in (VALID, COMBINATION)),
        ]


def named_files(options: Options) -> dict[str, list[Path]]:
    examples = [options.exp / DEN_FST, *ChainEgs.of(options).identifying_files()]
    return {facts.INIT_MODEL: [options.exp / FIRST_MODEL], facts.OWN_EXAMPLES: examples}


class ChainSources(Sources):
    def __init__(self, options: Options) -> None:
        _check(options)
        self._files = named_files(options)

    def facts(self, digests: Digests) -> dict[str, str]:
        return {name: digest_lines(digests.of(paths).values()) for name, paths in self._files.items()}


def _check(options: Options) -> None:
    own, egs, path = Nnet3Options.of(options), ChainEgs.of(options), options.exp / FIRST_MODEL
    archives = egs.archives()
    if (egs.directory / "valid_diagnostic.scp").exists() and not (egs.directory / VALID).exists():
        raise KorchError(
            f"{egs.directory} has egs for several tasks, which korch cannot train on. Use train.py."
        )
    needed = {path: -1, options.exp / DEN_FST: -6}
    needed |= dict.fromkeys([egs.directory / name for name in (VALID, TRAIN_SUBSET, COMBINATION)], -3)
    for missing in (each for each in needed if not each.is_file()):
        raise InputError(missing, None, f"no such file. Make it with --stage {needed[missing]}.")
    # The archives of a finished run may have been removed.
    if Experiment(options.exp).final.exists() and options.stage is None and not archives[0].exists():
        return
    for missing in (each for each in archives if not each.is_file()):
        raise InputError(
            missing, None, "no such file. Make the egs again, and train again, with --stage train."
        )
    model = read_nnet3(path)
    if not model.transitions:
        raise InputError(
            path, None, "this is a raw network. Give it as --trainer.input-model, with --stage -1."
        )
    if own.xent_regularize and XENT not in model.nodes:
        raise InputError(path, None, f"it has no {XENT}. Add that layer, or set --chain.xent-regularize 0.")
    if not any(
        each.get("LearningRateFactor", 1) and "LearningRate" in each for each in model.components.values()
    ):
        raise InputError(
            path, None, "none of its components can learn. Raise a learning-rate-factor above 0."
        )
    read_den_fst(options.exp / DEN_FST, pdfs := model.nodes[OUTPUT].dim)
    example = parse_example(next(read_entries(archives[0])), pdfs)
    (left, right), factor = model.context, own.frame_subsampling_factor
    faults = {
        "feat_dim": (egs.info("feat_dim"), model.nodes[INPUT].dim),
        "ivector_dim": (0 if example.ivector is None else example.ivector.size, model.ivector_dim),
        "frame-subsampling-factor": (example.subsampling or factor, factor),
    }
    # A frame shift takes up to half of an output frame from either side.
    for name, least in (("left_context", left + factor // 2), ("right_context", right + factor // 2)):
        faults[name] = min(egs.info(name), least), least
    for name, (found, wanted) in faults.items():
        if found != wanted:
            problem = f"these egs have a {name} of {found}, and {path} needs {wanted}. Make others"
            raise InputError(egs.directory, None, f"{problem}, with --stage -3 and no --egs.dir.")
