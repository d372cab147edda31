"""The decode and score stages: for each set the forward pass, the search in shards, and the scores."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from orchestrator.corpus.utterance import Utterance
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import step_name
from orchestrator.networks.user.source import source_digest
from orchestrator.options import Options
from orchestrator.stages import facts
from orchestrator.stages.features import input_facts, last_step
from orchestrator.stages.graph import SEARCH_FACTS
from orchestrator.stages.reading import check_module
from orchestrator.stages.step import Context, Outline, Step
from orchestrator.stages.train import COMBINE, MODEL_FACTS

# An hour gives 72 shards.
_SECONDS_PER_SHARD = 50
_MOST_SHARDS = 128
_SAMPLED_UTTERANCES = 30
# Scoring looks through the training utterances for copies of the set's own.
_QUICKLY_COMPARED = 5000


def steps(experiment: Experiment, options: Options, outline: Outline) -> Iterator[Step]:
    for name in outline.scored(options):
        shards, folder = outline.searches.get(name, 1), experiment.decoding(name)
        step = partial(Step, set=name, parts=shards, reads=[facts.BORROWED] * (name == DEV))
        passed, whole, scored = (step_name(kind, name) for kind in ("forward", "hyp", "score"))
        depends, after = [*MODEL_FACTS, *input_facts(name)], [COMBINE, *last_step(options, name)]
        yield step(passed, "decode", forward, depends, after, [COMBINE], places=[folder], on_slots=True)

        depends = [*depends, *SEARCH_FACTS]
        after = [passed] if name == DEV else [passed, step_name("hyp", DEV)]
        parts = [step_name("search", name, f"{shard + 1}_of_{shards}") for shard in range(shards)]
        for shard, part in enumerate(parts):
            yield step(part, "decode", search, depends, after, [passed], part=shard, part_of=whole)
        files = [experiment.hypotheses(name)]
        yield step(whole, "decode", gather_hypotheses, depends, parts, [passed], outputs=files, light=True)

        depends = [*depends, facts.transcripts(name)]
        files = [experiment.wer(name), folder / "scores.txt", folder / "scores.json"]
        light = outline.sizes[TRAIN] <= _QUICKLY_COMPARED
        yield step(scored, "score", score, depends, [whole], [whole], outputs=files, light=light)


def search_shards(options: Options, utterances: Sequence[Utterance], cores: int | None) -> int:
    """No result depends on it, so a rough duration will do.

    Each shard starts a process and reads the list of words, so there are no more than `cores`, if known.
    """
    if options.nj or cores == 1:
        return min(options.nj or 1, len(utterances))
    from orchestrator.corpus.audio import estimate_total_seconds

    seconds = estimate_total_seconds(utterances, _SAMPLED_UTTERANCES)
    worthwhile = max(math.ceil(seconds / _SECONDS_PER_SHARD), 1)
    return min(worthwhile, len(utterances), cores or _MOST_SHARDS)


def forward(context: Context) -> list[Path]:
    from orchestrator.decode.dispatch import ForwardPass

    forward_pass = ForwardPass(context.experiment, context.step.set)
    with context.pool(len(forward_pass.jobs), min_jobs=len(forward_pass.jobs)) as pool:
        return forward_pass.run(pool)


def search(context: Context) -> list[Path]:
    from orchestrator.decode.hypotheses import search_shard

    step = context.step
    written = search_shard(context.experiment, context.options, step.set, step.part, step.parts)
    check_module(context.experiment, source_digest)  # as it may have run the network
    return written


def gather_hypotheses(context: Context) -> list[Path]:
    from orchestrator.decode import hypotheses

    experiment, step = context.experiment, context.step
    if step.set == DEV:
        return hypotheses.choose_on_dev(experiment, context.options, step.parts, context.text(DEV))
    return hypotheses.gather_hypotheses(experiment, step.set, step.parts)


def score(context: Context) -> list[Path]:
    from orchestrator.check.overlap import overlap_of
    from orchestrator.decode.hypotheses import write_scores

    experiment, name = context.experiment, context.step.set
    return write_scores(experiment, name, context.text(name), overlap_of(experiment, name))
