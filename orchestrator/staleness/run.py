"""One run of an experiment, from the user's options to the steps that are left to do."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.base.disk import require_space
from orchestrator.cluster.ledger import Ledger
from orchestrator.corpus.formats import parts_of
from orchestrator.errors import KorchError
from orchestrator.experiment.digests import Digests
from orchestrator.experiment.last_run import clear_failures
from orchestrator.experiment.migrate import DEFAULTS
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.experiment.stamps import GRAPH, LAST_BLOCK, SCHEDULE, Stamps, step_name
from orchestrator.features.layout import relocate
from orchestrator.monitor.run_state import forget_last_run
from orchestrator.options import STAGES, Stage
from orchestrator.recipe.resolve import Inputs, ResolvedOptions
from orchestrator.registry import OBJECTIVES
from orchestrator.slots.inventory import Inventory, UnusableGpusError
from orchestrator.slots.source import SlotRequest
from orchestrator.stages.data import DATA
from orchestrator.stages.decode import search_shards
from orchestrator.stages.egs import EGS
from orchestrator.stages.facts import BORROWED, INIT_MODEL, gather_facts
from orchestrator.stages.preflight import Preflight
from orchestrator.stages.provenance import write_provenance
from orchestrator.stages.reading import digest_lists, named_files, pin_inputs, tell_warnings
from orchestrator.stages.run_plan import RunPlan, plan_steps
from orchestrator.stages.shared_egs import borrowed_files, check_fit, locate
from orchestrator.stages.step import Outline, Step, position
from orchestrator.stages.train import COMBINE
from orchestrator.staleness.own_files import OwnFiles
from orchestrator.staleness.previous import as_fitted_before, pending_restore
from orchestrator.staleness.restore import restore_training
from orchestrator.staleness.rewind import rewind
from orchestrator.staleness.survey import Survey, Surveyor, owes_to_training
from orchestrator.units.alphabet import CharacterOptions
from orchestrator.units.lexicon import PhoneOptions

# The features stage runs every pipe anyway, and on a cluster it has more than this one host for that.
_MOST_COSTLY_SOURCES = 300


class Run:
    def __init__(self, options: ResolvedOptions, cores: int | None = None, gpus: int | None = None) -> None:
        """Reads the user's input, so that its faults show before any job starts. A queue has no `cores`.

        `gpus` are those that the run is granted, if it names a number.
        """
        self.experiment = locate(options)
        self.options = options
        self._digests = Digests(self.experiment.stamps / "digests.json")
        self._preflight = read = Preflight(
            options, uses_gpus=lambda: _uses_gpus(options, cores, gpus), on_listed=self._digest_files
        )
        self.inputs, self.feature_config = read.inputs, read.feature_config
        if read.problems.errors:
            # The audio's faults are told in the same breath.
            self._check(self.inputs.sets)
        self.fit, self.sources = as_fitted_before(read.fit, self.experiment), read.sources
        self.options = options = self.fit.options
        sets, words = self.inputs.sets, read.words
        said = self.inputs.vocabularies[TRAIN] | self.inputs.vocabularies[DEV]
        self.lexicon = words.gaps.roughly_filled(words.lexicon, said) if words else None
        self._protect_users_files()
        searches = {name: search_shards(options, sets[name], cores) for name in sets if name != TRAIN}
        sizes = {name: len(each) for name, each in sets.items()}
        self.outline = Outline(sizes, searches, bool(words and words.gaps))
        self.steps = plan_steps(options, self.outline)

    def _digest_files(self, inputs: Inputs) -> None:
        """Before they are read, so that no edit can fall between their facts and their pins."""
        self._files = named_files(self.options, inputs) | {BORROWED: borrowed_files(self.experiment)}
        self._digests.of(path for paths in self._files.values() for path in paths if path.is_file())

    def survey(self) -> Survey:
        options, words = self.options, self._preflight.words
        facts = gather_facts(options, self.inputs, self.lexicon, words, self.feature_config, self._digests)
        facts |= self.sources.facts(self._digests) if self.sources else {}
        if start := options.starts_from:
            facts[INIT_MODEL] = start.checksum
        facts[DEFAULTS] = asdict(self.fit.defaults)
        surveyor = Surveyor(self.experiment, options, facts, self._digests, self.fit.fresh, self.inputs.sets)
        survey = surveyor.survey(self.steps)
        borrowers = {SCHEDULE, LAST_BLOCK, COMBINE, step_name("forward", DEV)}
        if self.experiment.lender and not borrowers.isdisjoint(survey.pending):
            check_fit(self.experiment.lender, facts, self._digests)
        is_given = self.inputs.lm and not options.lm_texts
        estimates_lm = bool(self.inputs.spelling) and not (is_given or options.search == "greedy")
        self._own_files = OwnFiles(self.experiment, self.steps, estimates_lm=estimates_lm)
        named = (
            self.inputs.lm,
            *options.lm_texts,
            PhoneOptions.of(options).lexicon,
            CharacterOptions.of(options).alphabet,
            options.feature_config,
            options.init_model,
        )
        self._own_files.check(survey.pending, filter(None, named))
        for line in survey.explain(self.steps):
            say(line)
        return survey

    def prepare(self, survey: Survey, gpus: int | None, ledger: Ledger | None) -> None:
        """Clear the way for the pending steps."""
        self._digests.save()
        clear_failures(self.experiment)
        forget_last_run(self.experiment)
        for name in self.inputs.sets:
            if self.experiment.features(name).is_relative_to(self.experiment.root):
                relocate(self.experiment.features(name))
        if not survey.pending:
            return
        self._check_what_is_new(survey)
        reserved = self._check_space(survey)
        if self.fit.fresh:
            say(f"defaults {self.fit.describe()}")
        self._own_files.claim()
        self._pin(survey)
        rewind(self.experiment, self.steps, survey)
        write_provenance(self.experiment, self.options)
        spelling = self.inputs.spelling
        if spelling and self.outline.guesses:
            spelling = replace(spelling, guessed=str(self.experiment.guesses))
        lists = digest_lists(self.inputs.sets) if DATA in survey.pending else ""
        plan = RunPlan(
            self.options,
            self.outline,
            spelling,
            self.inputs.lm,
            self.feature_config,
            gpus,
            ledger,
            lists,
            reserved,
        )
        plan.write(self.experiment)

    def forget_corpus(self) -> None:
        """Only `results` works after this. The jobs read the corpus themselves, and may take days."""
        del self._preflight, self.inputs, self.lexicon, self.sources, self._digests

    def results(self) -> Iterator[str]:
        """For a run that has reached its target."""
        if pending_restore(self.experiment):
            # It has stopped short of training, which may have come out the same.
            restore_training(self.experiment, RunPlan.read(self.experiment), or_begin=False)
        stamps = Stamps(self.experiment)
        for name in self.outline.sizes:
            if stamps.read(step_name("score", name)):
                wer = self.experiment.wer(name)
                first, *rest = wer.read_text().splitlines()
                yield f"{first} {wer}"
                yield from (f"  {line}" for line in rest if line.startswith("Warning"))

    def _pin(self, survey: Survey) -> None:
        # The lender may have finished or begun anew since.
        files = self._files | {BORROWED: [*self._files[BORROWED], *borrowed_files(self.experiment)]}
        for what, paths in self.sources.archives().items() if self.sources else ():
            files[what] = [*files.get(what, ()), *paths]
        steps = [step for step in self.steps if step.name in survey.pending]
        pin_inputs(self.experiment, steps, files, self.inputs.sets, self._digests)

    def _check_what_is_new(self, survey: Survey) -> None:
        """Once the data step is done its audio has passed, and once the egs and graph are, its words have."""
        problems = self._preflight.problems
        unread = [name for name in self.inputs.sets if step_name("cmvn", name) in survey.pending]
        if unread or not {DATA, EGS, GRAPH}.isdisjoint(survey.pending):
            if unread and DATA not in survey.pending:
                from orchestrator.check.dimensions import check_dimensions

                # The same audio is about to get other features.
                check_dimensions(self.inputs.sets, self.options, self.feature_config, problems)
            self._check(unread if DATA in survey.pending else [])
            tell_warnings(problems, self.experiment)

    def _check(self, heard: Collection[str]) -> None:
        self._preflight.check(heard, _MOST_COSTLY_SOURCES, held_out=True)
        self._preflight.problems.raise_errors()

    def _check_space(self, survey: Survey) -> int:
        """Returns the bytes that training has to leave for decoding."""
        # Imported late, so that a run with nothing to do loads no safetensors.
        from orchestrator.staleness.space import Sizes

        steps = steps_through(self.steps, STAGES[-1], self.options.exit_stage)
        due, stamps = [step for step in steps if step.name in survey.pending], Stamps(self.experiment)
        # What training leaves goes with it when it is set aside.
        gone = (step for step in due if not (survey.replaces_model and owes_to_training(step)))
        freed = sum(
            path.stat().st_size for step in gone for path in stamps.products(step.name) if path.exists()
        )
        sizes = Sizes(self).written_by(due)
        require_space(self.experiment.root, sizes, freed)
        return sizes.get("decoding", 0)

    def _protect_users_files(self) -> None:
        root, options = self.experiment.root, self.options
        if root.exists() and not root.is_dir():
            raise KorchError(f"exp={root} is a file. Give a directory, which need not exist yet.")
        taken = self.experiment.occupied(OBJECTIVES[options.objective].has_corpus)
        if taken and not self.experiment.stamps.exists():
            raise KorchError(
                f"exp={root} is not a korch experiment, and a run would overwrite {taken[0]}. "
                "Give a new directory."
            )
        written = root, self.experiment.kaldi_model, self.experiment.final, self.experiment.best
        start = options.init_model and options.init_model.resolve()
        if start and (
            start in map(Path.resolve, written) or start.parent == self.experiment.models.resolve()
        ):
            raise KorchError(f"init_model={options.init_model} is what this run writes. Give another exp=.")
        own_data = self.experiment.data(TRAIN).parent.resolve()
        lists = [
            part for path in (options.train, options.dev, *options.test) if path for part in parts_of(path)
        ]
        if inside := [path for path in lists if path.resolve().is_relative_to(own_data)]:
            raise KorchError(f"{inside[0]} is in a folder that this run writes. Copy it out of {root}.")


def _uses_gpus(options: ResolvedOptions, cores: int | None, gpus: int | None) -> bool:
    """Only a queue's are taken on trust."""
    if not SlotRequest(gpus, 1, options.use_gpu).wants_gpus:
        return False
    with suppress(UnusableGpusError):
        return cores is None or bool(Inventory().visible)
    return False


def steps_through(steps: list[Step], stage: Stage, exit_stage: Stage | int | None) -> list[Step]:
    """The steps that make up a target, short of `exit_stage`."""
    chosen = [step for step in steps if position(step.stage) <= position(stage)]
    return [step for step in chosen if exit_stage is None or position(step.stage) < position(exit_stage)]
