"""A recipe's options and corpus, under what the user has set."""

import dataclasses
import runpy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from orchestrator.base.console import warn
from orchestrator.base.heap import without_cycles
from orchestrator.corpus.formats import parts_of, read_set, set_name
from orchestrator.corpus.holdout import hold_out
from orchestrator.corpus.problems import Problems, collecting
from orchestrator.corpus.sampling import sample_of
from orchestrator.corpus.text import TextForm, case_of
from orchestrator.corpus.utterance import Corpus, Utterance
from orchestrator.decode.kept_words import KeptWords
from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.paths import DEV, TRAIN, Experiment, lender_of
from orchestrator.experiment.stamps import read_facts, step_name
from orchestrator.features.config import FeatureConfig, Kind, kind_of_config, read_feature_config
from orchestrator.networks import unfolded
from orchestrator.options import Options, check_options, default_of, unused_by
from orchestrator.recipe.config_file import read_config
from orchestrator.recipe.init_model import InitModel, carried_lm, read_init_model, words_of_model
from orchestrator.recipe.kept import Defaults, borrowing, recall, todays_defaults
from orchestrator.recipe.template import find
from orchestrator.registry import FRONT_ENDS, NETWORKS, OBJECTIVES, REGISTRIES, UNITS
from orchestrator.units import WORD_END, Spelling, TrainingText, choose_units, implied_units

DEFAULT_RECIPE = "digits"
DOWNLOADS = Path("downloads")


@dataclasses.dataclass(frozen=True)
class Inputs:
    sets: dict[str, list[Utterance]]
    """By name: train, dev, then each test set."""
    spelling: Spelling | None
    """A run on Kaldi's alignments has none."""
    lm: Path | None
    """Without one, or with `lm_text`, a beam search estimates its own."""
    vocabularies: dict[str, set[str]]
    carried: KeptWords | None = None
    """Those of `init_model`, if the estimate is joined with its language model."""
    whole: "Inputs | None" = None
    """If the dev set is held out: the sets before that."""

    @property
    def listed(self) -> "Inputs":
        return self.whole or self


class ResolvedOptions(Options):
    """Options that know where they came from."""

    _defaults: Defaults
    _chosen: frozenset[str]
    _starts_from: InitModel | None
    _asked: tuple[Mapping[str, Any], Mapping[str, Path] | None]

    def with_defaults(self, parts: Mapping[str, Any]) -> "ResolvedOptions":
        """As if a new experiment had these parts by default. It raises if they do not go with the rest."""
        return resolve_options(*self._asked, parts)

    @property
    def defaults(self) -> Defaults:
        return self._defaults

    @property
    def chosen(self) -> frozenset[str]:
        """The options that the user or the recipe names."""
        return self._chosen

    @property
    def starts_from(self) -> InitModel | None:
        """The `init_model`, if it is one of korch's."""
        return self._starts_from


def resolve_options(
    given: Mapping[str, Any], files: Mapping[str, Path] | None = None, parts: Mapping[str, Any] = {}
) -> ResolvedOptions:
    """Defaults, then the recipe's options, then `given`. An experiment that exists has its own defaults.

    `files` says which of `given` come from a config file. `parts` take the place of the usual ones.
    """
    asked = given, files
    needs_corpus = given.get("objective") not in OBJECTIVES or OBJECTIVES[given["objective"]].has_corpus
    is_unnamed = needs_corpus and not (given.get("recipe") or given.get("train"))
    recipe = DEFAULT_RECIPE if is_unnamed else given.get("recipe") or None
    own: Mapping[str, Any] = {}
    files = dict(files or {})
    if recipe is not None:
        for path, values in reversed(read_lineage(str(recipe)).items()):
            # A variant does not run into its base's experiment.
            values = unfolded(values, {**given, **own, **values}.get("model"))
            own = {**own, "exp": Path("exp", path.parent.name), **values}
            files |= dict.fromkeys(values.keys() - given.keys(), path)
        given = {**given, "recipe": recipe}
    given = unfolded(given, {**own, **given}.get("model"), files)
    place = {
        name: value for name, value in {**own, **given}.items() if name in ("exp", "recipe", "init_model")
    }
    located = check_options(place, files)
    if is_unnamed:
        _refuse_other_corpus(Experiment(located.exp))
    start = read_init_model(located.init_model, {**own, **given}) if located.init_model else None
    facts = read_facts(Experiment(located.exp))
    if start:
        given = {**start.handed_down({**own, **given}), **given}
    elif located.init_model:
        theirs = OBJECTIVES[{**own, **given}["objective"]].handed_down(
            located.init_model, Experiment(located.exp)
        )
        given = {name: value for name, value in theirs.items() if name not in own} | dict(given)
    kept = recall(facts, {**own, **given}) if facts and not parts else None
    own = _for_chosen_parts(own, given)
    inherited = _for_chosen_parts(kept.options, {**own, **given}) if kept else parts
    options = check_options({**inherited, **own, **given}, files)
    if start:
        start.check_options(options)
    settled = NETWORKS[options.model].settled(options, start.inherited() if start else {})
    if settled and not kept:
        options = check_options({**parts, **settled, **own, **given}, files)
    defaults = kept or todays_defaults(options, {**parts, **settled})
    if options.egs_dir and not kept:
        defaults = borrowing(defaults, read_facts(Experiment(lender_of(options.egs_dir))))
        options = check_options({**defaults.options, **settled, **own, **given}, files)
    if "feature_type" not in options.unused() and not {**own, **given}.get("feature_type"):
        kind = _unchosen_feature_type(options.feature_type, options.feature_config)
        options = options.model_copy(update={"feature_type": kind})
    resolved = ResolvedOptions.model_construct(**dict(options))
    resolved._defaults, resolved._chosen = defaults, frozenset({*own, *given})
    resolved._starts_from, resolved._asked = start, asked
    return resolved


def _unchosen_feature_type(kept: Kind | None, config: Path | None) -> Kind:
    if not kept:
        return kind_of_config(config) if config else FRONT_ENDS.default
    with suppress(InputError):
        if config and FRONT_ENDS[kept].has_conf and (own := kind_of_config(config)) != kept:
            warn(f"the experiment keeps feature_type={kept}, though {config} is for feature_type={own}.")
    return kept


def _for_chosen_parts(own: Mapping[str, Any], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """A recipe's or an experiment's options, less those of a part that the user has replaced."""
    chosen, kinds = {"objective": OBJECTIVES.default, **own, **given}, [each.option for each in REGISTRIES]
    if given.keys().isdisjoint(kinds) or chosen["objective"] not in OBJECTIVES:
        return own
    chosen = {"model": default_of("model", chosen["objective"]), **chosen}
    unused = unused_by(**{kind: chosen[kind] for kind in kinds if kind in chosen})
    return {name: value for name, value in own.items() if name not in unused}


def _refuse_other_corpus(experiment: Experiment) -> None:
    """`exp=` alone does not bring back an experiment's options."""
    if not (experiment.stamps.is_dir() and experiment.config.is_file()):
        return
    with suppress(InputError):
        stored = read_config(experiment.config)
        if (stored.get("recipe") or stored.get("train") or DEFAULT_RECIPE) != DEFAULT_RECIPE:
            raise KorchError(
                f"{experiment.root} was not made by the {DEFAULT_RECIPE} recipe, which runs when neither "
                f"recipe= nor train= is given. Repeat its options, or add --configfile {experiment.config}."
            )


def feature_config_for(
    options: ResolvedOptions, train: list[Utterance], *, opens_audio: bool = True
) -> FeatureConfig:
    """Refuses features that `init_model` was not trained on."""
    start = options.starts_from

    def rate() -> float:
        if start and start.features:
            return start.features.sample_rate
        # Imported late, since it needs numpy.
        from orchestrator.corpus.audio import suitable_rate

        return suitable_rate(train if opens_audio else [])

    kind = options.feature_type or FRONT_ENDS.default
    path = options.feature_config or (
        find(Path("conf", f"{kind}.conf")) if FRONT_ENDS[kind].has_conf else None
    )
    config = read_feature_config(kind, path, rate)
    if start and train and not train[0].features:
        start.check_features(config)
    return config


def needs_download(options: Options) -> bool:
    download = _script(options).get("DOWNLOAD")
    return options.corpus is None and download is not None and not download.location(DOWNLOADS).exists()


@without_cycles()
def read_inputs(options: Options, problems: Problems | None = None) -> Inputs:
    """Given `problems`, what is free of errors."""
    objective = OBJECTIVES[options.objective]
    objective.check_needs(options)
    if not objective.has_corpus:
        return Inputs({TRAIN: [], DEV: []}, None, None, {TRAIN: set(), DEV: set()})
    named = _name_tests(options.test)
    with collecting(problems) as problems:
        corpus = Corpus(train=[])
        with problems.noting():
            corpus = _recipe_corpus(options)
        read = partial(read_set, problems=problems)
        sets = {TRAIN: read(parts_of(options.train)) if options.train else corpus.train}
        form = _text_form(options, corpus, sets[TRAIN])
        if (dev := read(parts_of(options.dev)) if options.dev else corpus.dev) is not None:
            sets[DEV] = dev
        if holds_out := dev is None and not problems.errors:
            sets[TRAIN], sets[DEV] = hold_out(sets[TRAIN], options.dev_fraction)
        tests = {name: read([path]) for name, path in named.items()} or corpus.tests
        _check_names(tests)
        vocabularies: dict[str, set[str]] = {}
        for name, utterances in (sets | tests).items():
            sets[name], vocabularies[name] = form.apply(utterances)
        spelling = None
        if objective.has_words:
            with problems.noting():
                held_out = vocabularies[DEV] if holds_out else set()
                spelling = _spelling(
                    options, form, TrainingText(corpus, sets[TRAIN], vocabularies[TRAIN], held_out)
                )
    estimated = not objective.has_words or options.lm_order or options.search == "greedy"
    lm = options.lm if options.lm_texts else None if estimated else options.lm or corpus.lm
    if lm and options.lm_size and not options.lm_texts:
        raise KorchError(f"lm_size is for an LM that korch estimates, and this run has {lm}. Leave it out.")
    inputs = Inputs(sets, spelling, lm, vocabularies, carried_lm(options, lm))
    return dataclasses.replace(inputs, whole=_rejoined(inputs)) if holds_out else inputs


def _rejoined(inputs: Inputs) -> Inputs:
    sets, vocabularies = dict(inputs.sets), dict(inputs.vocabularies)
    # A single utterance is on both sides.
    if (dev := sets.pop(DEV)) != sets[TRAIN]:
        sets[TRAIN] = sorted(sets[TRAIN] + dev, key=attrgetter("id"))
    vocabularies[TRAIN] = vocabularies[TRAIN] | vocabularies.pop(DEV)
    return dataclasses.replace(inputs, sets=sets, vocabularies=vocabularies)


def _text_form(options: Options, corpus: Corpus, train: list[Utterance]) -> TextForm:
    sentences = [each.words for each in sample_of(train, 1000)]
    form = TextForm.of(sentences, options.text_case, options.punctuation)
    whole = dataclasses.replace(form, unspaced=False)
    if not (form.unspaced and OBJECTIVES[options.objective].has_words) or options.tokenization == "literal":
        return whole
    # Isolated words look like short sentences, but a lexicon has them.
    words = [word for each in sentences for word in whole.words(" ".join(each))]
    with suppress(InputError):
        listed = UNITS[choose_units(options, corpus)].listed_words(options, corpus)
        if 2 * sum(map(listed.__contains__, words)) > len(words):
            return whole
    return form


def _spelling(options: Options, form: TextForm, text: TrainingText) -> Spelling | None:
    case, entries = None if options.case_sensitive else case_of(text.words), None
    if options.init_model and options.init_vocabulary:
        start = options.starts_from if isinstance(options, ResolvedOptions) else None
        text = text._replace(
            inherited=(start or InitModel.read(options.init_model)).description.get("units", ())
        )
        if WORD_END not in text.inherited and not implied_units(options, text.corpus):
            first = words_of_model(options.init_model)
            text = text._replace(corpus=dataclasses.replace(text.corpus, lexicon=first.lexicon))
            entries = first.entries()
    units = choose_units(options, text.corpus, text.inherited)
    base = Spelling(units, case=case, turkic=form.turkic, unspaced=form.unspaced, entries=entries)
    return UNITS[units].spelling(options, text, base)


def data_dir_of(options: Options, name: str) -> Path:
    """The user's directory that a set comes from, in a run that has `train=`."""
    assert options.train
    return {TRAIN: options.train, DEV: options.dev or options.train, **_name_tests(options.test)}[name]


def _name_tests(paths: list[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in dict.fromkeys(paths):
        name = set_name(path)
        if name in named:
            raise KorchError(f"test sets {named[name]} and {path} are both named {name!r}. Rename one.")
        named[name] = path
    return named


def _check_names(tests: Iterable[str]) -> None:
    taken = {step_name("", name): name for name in (TRAIN, DEV)}
    for name in tests:
        if other := taken.get(step := step_name("", name)):
            problem = f"names the {name} set" if name == other else f"is too like {other!r}"
            raise KorchError(
                f"a test set is named after its directory or file, and {name!r} {problem}. Rename it."
            )
        taken[step] = name


def _recipe_corpus(options: Options) -> Corpus:
    script = _script(options)
    if "prepare" not in script:
        if options.corpus:
            raise KorchError("corpus= is read by a recipe's prepare.py. Add recipe=NAME, or leave it out.")
        if options.train is None:
            raise KorchError(f"recipe {options.recipe} has no prepare.py. Add train=DIR.")
        return Corpus(train=[])
    folder = options.corpus
    if folder is None and "DOWNLOAD" in script:
        folder = script["DOWNLOAD"].fetch(DOWNLOADS)
    elif folder is not None and not folder.is_dir():
        advice = ", or leave it out to download the corpus" if "DOWNLOAD" in script else ""
        raise KorchError(f"corpus={folder}: there is no such folder. Correct the path{advice}.")
    corpus: Corpus = script["prepare"](folder)
    return corpus


def _folder(recipe: str) -> Path:
    folder = find(Path("recipes", recipe))
    if not (folder / "config.yaml").is_file():
        known = sorted(path.parent.name for path in find(Path("recipes")).glob("*/config.yaml"))
        raise KorchError(f"there is no recipes/{recipe}/config.yaml. The recipes are: {', '.join(known)}.")
    return folder


def read_lineage(recipe: str) -> dict[Path, dict[str, Any]]:
    """The options in a recipe's config, then those of the recipe that it names as its `base`, and so on."""
    lineage: dict[Path, dict[str, Any]] = {}
    path = _folder(recipe) / "config.yaml"
    while True:
        lineage[path] = read_config(path)
        if (base := lineage[path].pop("base", None)) is None:
            return lineage
        try:
            following = _folder(str(base)) / "config.yaml"
        except KorchError as error:
            raise InputError(path, None, f"its base is {base}, and {error}") from None
        if following in lineage:
            raise InputError(path, None, f"its base, {base}, leads back to it. Name another, or none.")
        path = following


def _script(options: Options) -> dict[str, Any]:
    scripts = (
        [path.with_name("prepare.py") for path in read_lineage(options.recipe)] if options.recipe else []
    )
    return next((runpy.run_path(str(path.absolute())) for path in scripts if path.exists()), {})
