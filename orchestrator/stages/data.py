"""The data stage: each set as Kaldi data directories, and pronunciations for the words that lack one."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.base.heap import without_cycles
from orchestrator.corpus.data_dir import write_data_dir
from orchestrator.experiment.digests import ChangedError
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.pins import Pinned
from orchestrator.experiment.stamps import read_facts
from orchestrator.options import Options
from orchestrator.recipe.resolve import read_inputs
from orchestrator.registry import UNITS
from orchestrator.stages import facts
from orchestrator.stages.reading import digest_lists
from orchestrator.stages.step import Context, Outline, Step
from orchestrator.units.guesses import match_words, recall_guesses, remember_guesses, write_guesses
from orchestrator.units.lm_words import read_lm_text

DATA, GUESSES = "data.all", "data.guesses"

_UTTERANCES_PER_SHARD = 100
_MOST_SHARDS = 128


def steps(experiment: Experiment, _options: Options, outline: Outline) -> Iterator[Step]:
    depends = [fact(name) for name in outline.sizes for fact in (facts.audio, facts.transcripts)]
    folders = list(map(experiment.data, outline.sizes))
    tables = [folder / name for folder in folders for name in ("text", "utt2spk", "spk2utt")]
    yield Step(DATA, "data", write_data, [*depends, facts.PATHS], outputs=tables, places=folders)
    if outline.guesses:
        depends = [facts.LEXICON, facts.LM_WORDS, *map(facts.pronunciations, (TRAIN, DEV))]
        files, reads = [experiment.guesses], [facts.LEXICON, facts.LM, facts.BORROWED]
        yield Step(
            GUESSES, "data", guess_pronunciations, depends, [DATA], reads=reads, outputs=files, places=files
        )


def count_shards(utterances: int) -> int:
    """The square root keeps shards worth their start-up, and still fills a large machine or a queue."""
    return min(math.ceil(math.sqrt(2 * utterances / _UTTERANCES_PER_SHARD)), utterances, _MOST_SHARDS)


def write_data(context: Context) -> list[Path]:
    experiment, plan, written = context.experiment, context.plan, []
    sets = read_inputs(context.options).sets
    if plan.lists and digest_lists(sets) != plan.lists:
        raise ChangedError("a list of utterances or of their transcripts")
    for name, utterances in sets.items():
        shutil.rmtree(experiment.data_shard(name, 0).parent, ignore_errors=True)
        written += write_data_dir(experiment.data(name), utterances)
        shards = count_shards(plan.outline.sizes[name])
        for shard in range(shards):
            start, end = (len(utterances) * bound // shards for bound in (shard, shard + 1))
            written += write_data_dir(experiment.data_shard(name, shard), utterances[start:end])
    say("utterances: " + ", ".join(f"{len(utterances):,} {name}" for name, utterances in sets.items()))
    if (spelling := plan.spelling) and spelling.path:
        say(f"the units are the {spelling.units} of {spelling.path}")
    elif spelling:
        is_default = spelling.units == UNITS.default and not context.options.units
        reason, count = ", as there is no lexicon" * is_default, len(spelling.lexicon(()).units)
        say(f"the units are {spelling.units}{reason}: {count:,} in all")
    if texts := context.options.lm_texts:
        sources = ", ".join(map(str, filter(None, [*texts, plan.lm])))
        say(f"the language model is made from {sources} and the training text")
    elif plan.lm:
        say(f"the language model is {plan.lm}")
    if sets[TRAIN][0].features and context.options.speeds != [1]:
        say("the training data has a feats.scp, which is used as it is, without speed perturbation")
    return written


@without_cycles()
def guess_pronunciations(context: Context) -> list[Path]:
    assert context.plan.spelling
    experiment, spelling = context.experiment, replace(context.plan.spelling, guessed=None)
    train, dev = (set(chain.from_iterable(context.text(name).values())) for name in (TRAIN, DEV))
    # The guesses outlast this step, even if it then stops.
    with Pinned(experiment, GUESSES).reading():
        text = read_lm_text(context.options, spelling, train)
        words = match_words(spelling, train, dev, context.plan.lm, text and text.counts())
    conditions = (read_facts(experiment) or {})[facts.pronunciations(TRAIN)]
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
