"""What each step does. An action returns the files that it wrote.

Each imports its own stage, since a job's process runs one action, and most are over within a second.
"""

import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain, filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.base.console import say, warn
from orchestrator.base.files import write_text
from orchestrator.base.garbage import without_cycles
from orchestrator.base.heap import keep_freed_memory
from orchestrator.corpus.data_dir import read_data_dir, split_words, write_data_dir
from orchestrator.corpus.table import read_table
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.digests import digest_lines
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.experiment.stamps import Stamps
from orchestrator.recipe.resolve import data_dir_of, read_inputs
from orchestrator.stages.facts import pronunciations
from orchestrator.stages.lending import locate
from orchestrator.stages.position import position
from orchestrator.stages.run_plan import RunPlan
from orchestrator.stages.steps import EVALUATION_FACTS
from orchestrator.train.schedule import format_schedule

if TYPE_CHECKING:
    from orchestrator.slots.pool import Pool
    from orchestrator.slots.timesheet import Timesheet
    from orchestrator.train.plan import TrainingPlan


class Actions:
    def __init__(self, orders: RunPlan, step: str, threads: int) -> None:
        self._step = step
        self._orders, self._options, self._threads = orders, orders.options, threads
        self._experiment = locate(orders.options)
        self.notes: dict[str, Any] = {}
        """For the step's stamp."""

    def write_data(self, shards: Mapping[str, int]) -> list[Path]:
        written = []
        sets = read_inputs(self._options).sets
        for name, utterances in sets.items():
            shutil.rmtree(self._experiment.data_shard(name, 0).parent, ignore_errors=True)
            written += write_data_dir(self._experiment.data(name), utterances)
            for shard in range(shards[name]):
                start, end = (len(utterances) * bound // shards[name] for bound in (shard, shard + 1))
                written += write_data_dir(self._experiment.data_shard(name, shard), utterances[start:end])
        say("utterances: " + ", ".join(f"{len(utterances):,} {name}" for name, utterances in sets.items()))
        if spelling := self._orders.spelling:
            units = (
                f"the phones of {spelling.path}" if spelling.path else "characters, as there is no lexicon"
            )
            say(f"the units are {units}")
        if self._orders.lm:
            say(f"the language model is {self._orders.lm}")
        if sets[TRAIN][0].features and self._options.speeds != [1]:
            say("the training data has a feats.scp, which is used as it is, without speed perturbation")
        return written

    @without_cycles()
    def guess_pronunciations(self) -> list[Path]:
        from orchestrator.units.guesses import match_words, recall_guesses, remember_guesses, write_guesses

        assert self._orders.spelling
        experiment, spelling = self._experiment, replace(self._orders.spelling, guessed=None)
        train, dev = (set(chain.from_iterable(self._text(name).values())) for name in (TRAIN, DEV))
        words = match_words(spelling, train, dev, self._orders.lm)
        conditions = (Stamps(experiment).read_facts() or {})[pronunciations(TRAIN)]
        guesses = recall_guesses(experiment.trained_guesses, conditions)
        guesses |= words.guesser.guess([word for word in words.gaps.guessed if word not in guesses])
        if not experiment.lender:
            trained = {word: phones for word, phones in guesses.items() if word in train}
            remember_guesses(experiment.trained_guesses, conditions, trained)
        write_guesses(experiment.guesses, entries := words.gaps.entries(guesses))
        say(
            f"{experiment.guesses} pronounces the words that the lexicon lacks: "
            f"{len(entries):,} in all, of which {len(entries.keys() & train):,} are trained on"
        )
        return [experiment.guesses]

    def extract(self, name: str, shard: int) -> list[Path]:
        from orchestrator.features.extract import write_shard

        keep_freed_memory()
        utterances = read_data_dir(self._experiment.data_shard(name, shard))
        speeds = self._options.speeds_of(name)
        directory = self._experiment.features(name)
        return write_shard(utterances, self._orders.feature_config, speeds, directory, shard)

    def gather(self, name: str, shards: int) -> list[Path]:
        from orchestrator.features.store import gather

        return gather(self._experiment.features(name), shards)

    def index_given(self, name: str) -> list[Path]:
        from orchestrator.features.given import index_given

        utterances, directory = read_data_dir(self._experiment.data(name)), self._experiment.features(name)
        data, ivectors = data_dir_of(self._options, name), self._options.online_ivector_dir
        return index_given(
            directory, data, utterances, ivectors, self._orders.feature_config, self._options.cmvn
        )

    def make_aligned_egs(self) -> list[Path]:
        from orchestrator.features.store import FeatureSet
        from orchestrator.objectives.nnet2.egs import write_aligned_egs

        assert self._options.ali and self._options.lang
        sets = {name: FeatureSet(self._experiment.features(name), "none") for name in (TRAIN, DEV)}
        return write_aligned_egs(self._experiment.egs, sets, self._options.ali, self._options.lang)

    @without_cycles()
    def make_egs(self) -> list[Path]:
        from orchestrator.egs.index import write_egs
        from orchestrator.features.store import FeatureSet
        from orchestrator.objectives.lfmmi.egs import write_chain_egs

        assert self._orders.spelling
        texts = {name: self._text(name) for name in (TRAIN, DEV)}
        words = set(chain.from_iterable(words for text in texts.values() for words in text.values()))
        lexicon = self._orders.spelling.lexicon(words)
        for entry in filterfalse(lexicon.has, self._orders.spelling.preferred):
            warn(f"{self._orders.spelling.path} has no entry {entry!r}, which train_pronunciations names.")
        if self._orders.spelling.guesses:
            # What is still lacking is noise in the dev set, for which the network has no unit.
            has = lexicon.pronunciations.__contains__
            texts[DEV] = {key: tuple(filter(has, words)) for key, words in texts[DEV].items()}
        sets = {name: FeatureSet(self._experiment.features(name), "none") for name in texts}
        if self._options.objective == "lfmmi":
            return write_chain_egs(self._experiment.egs, sets, texts, lexicon, self._options)
        subsampling = self._options.frame_subsampling_factor
        written = []
        for name, text in texts.items():
            written += write_egs(self._experiment.egs, name, sets[name], text, lexicon, subsampling)
        return written

    def make_graph(self) -> list[Path]:
        from orchestrator.decode.vocabulary import prepare_search

        orders, text = self._orders, self._text(TRAIN).values()
        assert orders.spelling
        return prepare_search(self._options, orders.spelling, orders.lm, text, self._experiment.graph)

    def import_graph(self) -> list[Path]:
        from orchestrator.decode.hmm import import_graph

        assert self._options.graph and self._options.ali
        return import_graph(
            self._options.graph, self._options.ali / "final.mdl", self._experiment.graph, self._options.lang
        )

    def write_schedule(self) -> list[Path]:
        plan = self._plan()
        write_text(self._experiment.schedule, format_schedule(plan.schedule))
        say(plan.describe())
        return [self._experiment.schedule]

    def train_block(self, block: int, blocks: int) -> list[Path]:
        keep_freed_memory()  # else most of a merge is page faults
        plan = self._plan()
        end = len(plan.schedule) * block // blocks
        if self._options.exit_stage is not None:
            stop = position(self._options.exit_stage)
            if stop.stage == "train" and stop.iteration < end:
                end = stop.iteration
                self.notes["exit_stage"] = self._options.exit_stage
        self.notes["end"] = end
        # The first iteration's workers all start while one makes the first model, unless they queue.
        first = plan.schedule[0].jobs if plan.schedule and not self._orders.ledger else 1
        with self._pool(plan.most_jobs, announce=True, min_jobs=first) as pool:
            if self._train(plan, pool, end) is not None:
                self.notes["end"] = min(end, Checkpoints(self._experiment.models).kept()[-1])
        return []

    def combine(self) -> list[Path]:
        from orchestrator.train.combine import candidate_sizes, combine

        plan = self._plan()
        with self._pool(len(candidate_sizes(len(plan.late)))) as pool:
            # This trains only if a late model has been damaged since.
            late = plan.late
            if (best := self._train(plan, pool, len(plan.schedule))) is not None:
                patience = self._options.early_stopping
                say(f"stopping early: {patience} iterations after model {best}, the dev set does no better")
                late = range(best, best + 1)
            # How ready-made features were computed is not known.
            ready_made = (self._experiment.data(TRAIN) / "feats.scp").exists()
            features = {} if ready_made else asdict(self._orders.feature_config)
            combine(self._experiment, self._options, late, pool, features)
        return [self._experiment.final]

    def export_nnet2(self) -> list[Path]:
        from orchestrator.objectives.nnet2.export import export_nnet2

        return export_nnet2(self._experiment, self._options)

    def forward(self, name: str) -> list[Path]:
        from orchestrator.decode.dispatch import ForwardPass

        forward_pass = ForwardPass(self._experiment, name)
        with self._pool(len(forward_pass.jobs)) as pool:
            return forward_pass.run(pool)

    def search(self, name: str, shard: int, shards: int) -> list[Path]:
        from orchestrator.decode.hypotheses import search_shard

        return search_shard(self._experiment, self._options, name, shard, shards)

    def gather_hypotheses(self, name: str, shards: int) -> list[Path]:
        from orchestrator.decode.hypotheses import choose_on_dev, gather_hypotheses

        if name == DEV:
            return choose_on_dev(self._experiment, self._options, shards, self._text(DEV))
        return gather_hypotheses(self._experiment, name, shards)

    def score(self, name: str) -> list[Path]:
        from orchestrator.decode.hypotheses import write_scores

        return write_scores(self._experiment, name, self._text(name))

    def report(self, sets: list[str]) -> list[Path]:
        from orchestrator.monitor.report import write_report

        blocks = sum(step.action == "train_block" for step in self._orders.steps)
        write_report(self._experiment, self._options, sets, blocks, queued=self._orders.ledger is not None)
        return [self._experiment.report]

    def _text(self, name: str) -> dict[str, tuple[str, ...]]:
        return read_table(self._experiment.data(name) / "text", split_words)

    def _plan(self) -> "TrainingPlan":
        from orchestrator.train.plan import plan_training

        return plan_training(self._experiment, self._options)

    def _train(self, plan: "TrainingPlan", pool: "Pool", end: int) -> int | None:
        """The checkpoint that early stopping has settled on, if any."""
        from orchestrator.evaluation.background import BackgroundEvaluator
        from orchestrator.experiment.timings import Accountant
        from orchestrator.monitor.progress import show_progress
        from orchestrator.stages.pools import worker_command
        from orchestrator.train.loop import Trainer

        facts = Stamps(self._experiment).read_facts() or {}
        conditions = digest_lines([self._options.wer_utterances, *map(facts.get, EVALUATION_FACTS)])
        command = worker_command(self._experiment, self._step)
        evaluator = BackgroundEvaluator(self._experiment, self._options, plan, pool, command, conditions)
        queued = self._orders.ledger is not None
        accountant = Accountant(self._experiment, self._timesheet, due=self._due_since(), queued=queued)
        with evaluator, show_progress(plan.schedule, evaluator.latest) as report:
            Trainer(self._experiment, self._options, plan, pool, evaluator, accountant).train(end, report)
        return evaluator.stopped_at()

    def _due_since(self) -> float:
        """When the run began, or the last of the steps ended that this one waits for."""
        step = next(step for step in self._orders.steps if step.name == self._step)
        paths = [RunPlan.path(self._experiment), *map(Stamps(self._experiment).path, step.after)]
        return max(path.stat().st_mtime for path in paths if path.exists())

    @cached_property
    def _timesheet(self) -> "Timesheet":
        from orchestrator.experiment.board import Board
        from orchestrator.slots.timesheet import Timesheet

        return Timesheet(Board(self._experiment).post)

    def _pool(self, max_jobs: int, *, announce: bool = False, min_jobs: int = 1) -> "Pool":
        from orchestrator.slots.pool import SlotRequest
        from orchestrator.stages.pools import open_pool

        request = SlotRequest(
            gpus=self._orders.gpus,
            cpus=self._threads,
            label=str(self._experiment.root.resolve()),
            max_jobs=max_jobs,
            min_jobs=min_jobs,
            announce=announce,
            **self._options.model_dump(include={"use_gpu", "jobs_per_gpu", "hang_timeout"}),
        )
        return open_pool(self._experiment, self._step, request, self._orders.ledger, self._timesheet)
