"""What a Kaldi recipe gives a run: checks of its files before any job starts, and their facts."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from orchestrator.base.console import warn
from orchestrator.corpus.cmvn_opts import CMVN_OPTS, cmvn_of_model, format_cmvn_opts
from orchestrator.corpus.kaldi_inputs import Given, read_given, read_statistics
from orchestrator.corpus.lines import read_lines
from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.digests import Digests, digest_lines
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import read_facts
from orchestrator.features.extract import matrix_shape
from orchestrator.features.kinds import kind_of_features, kind_of_model, mismatch, sample_features
from orchestrator.kaldi.alignments import alignment_files
from orchestrator.kaldi.location import MatrixLocation
from orchestrator.kaldi.matrix import Matrix
from orchestrator.kaldi.nnet2 import Nnet2, read_nnet2
from orchestrator.kaldi.transitions import read_transition_model
from orchestrator.objectives import EgsEstimate, Sources
from orchestrator.objectives.nnet2 import Nnet2Options
from orchestrator.options import Options, default_of
from orchestrator.recipe.resolve import Inputs, data_dir_of
from orchestrator.stages import facts
from orchestrator.stages.shared_egs import locate

_SHAPE_OPTIONS = (
    "splice_indexes num_hidden_layers pnorm_input_dim pnorm_output_dim bias_stddev lda_dim add_layers_period "
    "within_class_factor presoftmax_prior_scale_power"
)
# How many times nearer to 0 the other way must bring the LDA's output, to be taken for the model's.
_CLEARLY_NEARER = 4


class KaldiRecipe(Sources):
    def __init__(self, options: Options, inputs: Inputs) -> None:
        self._own = own = Nnet2Options.of(options)
        ali, lang = own.kaldi_dirs()
        self._options, self._sets, self._experiment = options, inputs.sets, locate(options)
        for name, utterances in inputs.sets.items():
            if not utterances[0].features:
                problem = (
                    "it has no feats.scp, and nnet2 uses Kaldi's features. Run steps/make_mfcc.sh on it."
                )
                raise InputError(data_dir_of(options, name), None, problem)
        self.given = {
            name: read_given(data_dir_of(options, name), utterances, own.online_ivector_dir, options.cmvn)
            for name, utterances in inputs.sets.items()
        }
        self.transitions = read_transition_model(ali / "final.mdl")
        labels = [
            *alignment_files(ali),
            ali / "final.mdl",
            lang / "phones/silence.csl",
        ]
        self._files = {facts.ALIGNMENTS: labels}
        if own.graph:
            self._files[facts.KALDI_GRAPH] = [own.graph / "HCLG.fst", own.graph / "words.txt"]
        for path in (path for paths in self._files.values() for path in paths if not path.is_file()):
            raise InputError(path, None, "no such file. Check the path.")
        for directory in filter(None, (lang, own.graph)):
            _check_phones(directory / "phones.txt", ali / "phones.txt")
        if options.init_model:
            self._files[facts.INIT_MODEL] = [options.init_model]
            self._check_init_model(options.init_model, ali)

    def facts(self, digests: Digests) -> dict[str, str]:
        found = {name: digest_lines(map(digests.of(paths).get, paths)) for name, paths in self._files.items()}
        for name, given in self.given.items():
            found[facts.given(name)] = self._given_fact(name, digests)
            found[facts.given_archives(name)] = digest_lines(given.ivectors.values())
        if self._options.init_model:
            self._check_input(self._options.init_model, found[facts.INIT_MODEL])
        self._warn_of_idle_options()
        return found

    def archives(self) -> dict[str, list[Path]]:
        places = {
            name: (*own.statistics.values(), *own.ivectors.values()) for name, own in self.given.items()
        }
        return {
            facts.given(name): list(map(Path, {MatrixLocation.parse(each).path for each in own}))
            for name, own in places.items()
        }

    def estimate_egs(self) -> EgsEstimate:
        first, ivectors = self._sets[TRAIN][0], self.given[TRAIN].ivectors
        ivector_dim = matrix_shape(ivectors[first.id], first)[1] if ivectors else 0
        return EgsEstimate(self.transitions.num_pdfs, ivector_dim, label_bytes=2)

    def _given_fact(self, name: str, digests: Digests) -> str:
        """Features that were once indexed with a `cmvn.scp` also serve a model that has no use for it."""
        given, lender = self.given[name], self._experiment.lender
        owner = Experiment(lender) if lender and name in (TRAIN, DEV) else self._experiment
        fact = _digest_given(given, digests)
        before: str = (read_facts(owner) or {}).get(facts.given(name), fact)
        if before != fact and self._options.cmvn != "speaker":
            with suppress(KorchError):
                statistics = read_statistics(data_dir_of(self._options, name), self._sets[name])
                if _digest_given(given._replace(statistics=statistics), digests) == before:
                    return before
        return fact

    def _check_init_model(self, path: Path, ali: Path) -> None:
        if not (model := read_nnet2(path)).transitions.has_tree_of(self.transitions):
            problem = (
                f"it was trained for another tree than that of {ali}. Give alignments made with its tree."
            )
            raise InputError(path, None, problem)
        self._unlike_input = self._find_unlike_input(path, model)

    def _check_input(self, path: Path, digest: str) -> None:
        """An experiment that has trained the model on other input goes on with that."""
        if not (fault := self._unlike_input):
            return
        options, before = self._options, read_facts(self._experiment) or {}
        now = {facts.INIT_MODEL: digest, "cmvn": options.cmvn, "norm_vars": self._own.norm_vars}
        if not (
            before.get("num_epochs") and self._experiment.models.exists() and now.items() <= before.items()
        ):
            raise InputError(path, None, fault)
        warn(f"{path}: {fault} {self._experiment.root} goes on as it began, so give another exp= too.")

    def _find_unlike_input(self, path: Path, model: Nnet2) -> str | None:
        ours = format_cmvn_opts(self._options.cmvn, self._own.norm_vars)
        if (path.parent / "final.mat").exists():
            return (
                "the final.mat beside it says that it was trained with --feat-type lda, which korch does "
                "not have. Give a model of raw features."
            )
        stated, sample = cmvn_of_model(path), sample_features(self._sets[TRAIN])
        trained = kind_of_model({**model.shape, "norm_vars": self._own.norm_vars, **stated}, model.tensors)
        if self._own.guess_feature_kind and (unlike := mismatch(trained, kind_of_features(sample))):
            return (
                f"it seems that it {unlike}. Give the features that it was trained on. If these are they, "
                "set guess_feature_kind=false."
            )
        if stated:
            if (theirs := format_cmvn_opts(**stated)) != ours:
                return (
                    f"its {CMVN_OPTS} says that it was trained with {theirs}, and this run has {ours}. "
                    f"Set cmvn={stated['cmvn']} norm_vars={str(stated['norm_vars']).lower()}."
                )
        elif (kept := _saw_means(model, sample)) is not None and kept != (self._options.cmvn == "none"):
            how, right = ("without", "none") if kept else ("with", "speaker")
            return (
                f"its LDA shows that it was trained {how} mean normalisation, and this run has {ours}. "
                f"Copy its {CMVN_OPTS} beside it, or set cmvn={right}."
            )
        return None

    def _warn_of_idle_options(self) -> None:
        options = self._options
        idle = [name for name in _SHAPE_OPTIONS.split() if getattr(options, name) != default_of(name, "ce")]
        if idle and options.init_model:
            warn(f"the network is that of {options.init_model}, so these have no effect: {', '.join(idle)}")


def _saw_means(model: Nnet2, sample: Sequence[Matrix]) -> bool | None:
    """Whether its features kept their mean, if that shows: the LDA's bias takes their mean to 0."""
    bias = model.tensors["lda.bias"]
    # I-vectors have a mean of their own.
    if (
        not (sample and bias.any())
        or model.shape["ivector_dim"]
        or sample[0].shape[1] != model.shape["feature_dim"]
    ):
        return None
    mean = np.tile(np.concatenate(sample).mean(0), len(model.shape["splice"]))
    kept, removed = np.linalg.norm(model.tensors["lda.weight"] @ mean + bias), np.linalg.norm(bias)
    return None if max(kept, removed) < _CLEARLY_NEARER * min(kept, removed) else bool(kept < removed)


def _check_phones(one: Path, other: Path) -> None:
    """Disambiguation symbols depend on the lexicon, and may differ."""

    def phones(path: Path) -> list[list[str]]:
        return [line.split() for _, line in read_lines(path) if not line.startswith("#")]

    if one.exists() and other.exists() and phones(one) != phones(other):
        raise KorchError(
            f"{one} and {other} list different phones. Give directories that were made for one lang."
        )


def _digest_given(given: Given, digests: Digests) -> str:
    def by_content(places: Mapping[str, str]) -> Iterable[object]:
        locations = {key: MatrixLocation.parse(place) for key, place in places.items()}
        contents = digests.of(map(Path, {each.path for each in locations.values()}))
        return ((key, contents[Path(each.path)], *each[1:]) for key, each in locations.items())

    return digest_lines([*by_content(given.statistics), given.ivector_period, *by_content(given.ivectors)])
