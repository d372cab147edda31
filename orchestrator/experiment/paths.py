"""Where each file of an experiment lives."""

import re
from dataclasses import dataclass
from pathlib import Path

from orchestrator.experiment.checkpoints import Checkpoints

TRAIN = "train"
DEV = "dev"

_LOG = re.compile(
    r"(?:check|nnet_init|evaluator|combine|compute_prob_valid\.final"
    r"|(?:train\.[0-9]+|evaluate|merge|combine|forward\..+)\.[0-9]+)\.log|evaluator\.jsonl"
)
_LOG_OF_TRAINING = re.compile(
    r"(?:train\.[0-9]+|evaluate|progress|compute_prob_(?:train|valid))\.[0-9]+\.log"
)


@dataclass(frozen=True)
class _Place:
    """An attribute of an experiment, which gives this path within it."""

    path: str

    def __get__(self, experiment: "Experiment", _owner: object) -> Path:
        return experiment.root / self.path


@dataclass(frozen=True)
class Experiment:
    root: Path
    lender: Path | None = None
    """The experiment that `egs_dir` names. It holds the egs, and the train and dev features."""

    config = _Place("config.yaml")
    config_as_written = _Place("stamps/config.yaml")
    environment = _Place("environment.json")
    stamps = _Place("stamps")
    run_plan = _Place("stamps/orders.json")
    logs = _Place("log")
    queue_logs = _Place("log/queue")
    mail = _Place("stamps/mail")
    """Messages to and from the workers in a cluster's queue."""
    guesses = _Place("guessed_lexicon.txt")
    schedule = _Place("schedule.tsv")
    jobs = _Place("jobs.jsonl")
    iterations = _Place("iterations.jsonl")
    models = _Place("train")
    final = _Place("final.safetensors")
    evaluations = _Place("evaluations.jsonl")
    evaluator_ledger = _Place("log/evaluator.jsonl")
    best = _Place("best.safetensors")
    kaldi_model = _Place("final.mdl")
    previous = _Place("previous")
    graph = _Place("graph")
    report = _Place("report.html")

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.models)

    def folders(self) -> list[Path]:
        """Those of the stages' results."""
        fixed = self.data(TRAIN).parent, self.root / "features", self.root / "egs", self.models, self.graph
        return [*fixed, *map(self.decoding, self.decoded_sets())]

    def occupied(self, has_corpus: bool = True) -> list[Path]:
        """What is already there, of the files and folders that a run writes or removes."""
        files = (
            self.config,
            self.final,
            self.best,
            self.kaldi_model,
            *self.records(),
            self.schedule,
            self.guesses,
            self.report,
            self.environment,
        )
        folders = self.folders() if has_corpus else [self.models]
        return [path for path in (*folders, *files, *self.own_logs()) if path.exists()]

    def place_of(self, path: Path, other: "Experiment") -> Path:
        """Where a file of another experiment would be in this one."""
        return self.root / path.relative_to(other.root)

    def records(self) -> list[Path]:
        """The files that training adds lines to."""
        return [self.jobs, self.iterations, self.evaluations]

    def own_logs(self) -> list[Path]:
        return [path for path in self.logs.glob("*") if _LOG.fullmatch(path.name)]

    def training_logs(self) -> list[Path]:
        return [path for path in self.logs.glob("*.log") if _LOG_OF_TRAINING.fullmatch(path.name)]

    def step_log(self, step: str) -> Path:
        return self.logs / "steps" / f"{step}.log"

    def data(self, name: str) -> Path:
        return self.root / "data" / name

    def data_shard(self, name: str, shard: int) -> Path:
        return self.data(name) / "split" / str(shard)

    def features(self, name: str) -> Path:
        owner = self.lender if self.lender and name in (TRAIN, DEV) else self.root
        return owner / "features" / name

    @property
    def trained_guesses(self) -> Path:
        """The guesses that the egs were made with."""
        return (self.lender or self.root) / "stamps" / "guesses.json"

    @property
    def egs(self) -> Path:
        return (self.lender or self.root) / "egs"

    def decoding(self, name: str) -> Path:
        return self.root / f"decode_{name}"

    def decoded_sets(self) -> list[str]:
        return sorted(path.name.removeprefix("decode_") for path in self.root.glob("decode_*"))

    def posteriors(self, name: str) -> Path:
        return self.decoding(name) / "shards"

    @property
    def choice(self) -> Path:
        """The search, and the weights that the dev set chose for it."""
        return self.decoding(DEV) / "weights.json"

    def hypotheses(self, name: str) -> Path:
        return self.decoding(name) / "hyp.txt"

    def wer(self, name: str) -> Path:
        return self.decoding(name) / "wer"


def lender_of(egs_dir: Path) -> Path:
    """Kaldi's --egs-dir names the egs themselves, and not their experiment."""
    return egs_dir.parent if egs_dir.name == "egs" and not Experiment(egs_dir).stamps.exists() else egs_dir
