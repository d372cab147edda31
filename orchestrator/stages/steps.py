"""The steps of a run: what each waits for, and which facts its result depends on."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import KorchError
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.options import Options, Stage, names_in
from orchestrator.stages import facts

DATA, EGS, SCHEDULE, GRAPH = "data.all", "egs.all", "train.schedule", "graph"
GUESSES = "data.guesses"
LAST_BLOCK, COMBINE = "train.last", "combine.all"

_UTTERANCES_PER_SHARD = 100
_MOST_SHARDS = 128
# Starting a block costs seconds, which hours of training hide.
_UTTERANCES_PER_BLOCK = 500_000
_MOST_BLOCKS = 20


@dataclass(frozen=True)
class Step:
    name: str
    stage: Stage
    action: str
    """A function of `actions`, which is called with `arguments`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    facts: list[str] = field(default_factory=list)
    """All that the result depends on, also by way of earlier steps."""
    after: list[str] = field(default_factory=list)
    follows: list[str] = field(default_factory=list)
    """Steps that may not give the same bits twice, so that this one is redone whenever they are."""
    on_slots: bool = False
    part_of: str | None = None
    """The only step that reads the result. While that one stands, its work may be cut into other parts."""


def plan_steps(
    options: Options,
    sizes: Mapping[str, int],
    searches: Mapping[str, int] | None = None,
    guesses: bool = False,
) -> list[Step]:
    """In an order that they can run in. By set: its number of utterances, and of jobs for its search.

    `guesses` says whether there are words to find pronunciations for.
    """
    planner = _Planner(options, sizes, guesses)
    steps = [
        planner.data(),
        *planner.guesses(),
        *planner.features(),
        *planner.egs(),
        *planner.graph(),
        *planner.training(),
        *planner.export(),
        *(step for name in planner.scored for step in planner.decoding(name, (searches or {}).get(name, 1))),
        planner.report(),
    ]
    if len({step.name for step in steps}) < len(steps):
        raise KorchError(f"two of the sets {', '.join(sizes)} have names that are too alike. Rename one.")
    return steps


def feature_facts(name: str) -> list[str]:
    return [facts.audio(name), "feature_type", facts.FEATURE_CONFIG, *(["speeds"] if name == TRAIN else [])]


def input_facts(name: str) -> list[str]:
    """Of all that the network reads."""
    return [*feature_facts(name), facts.given(name)]


def example_facts(name: str) -> list[str]:
    labels = [facts.ALPHABET, facts.transcripts(name), facts.pronunciations(name), facts.ALIGNMENTS]
    return [*input_facts(name), *labels, facts.TOPOLOGY, *names_in("egs")]


TRAINING_FACTS = [
    *example_facts(TRAIN),
    facts.INIT_MODEL,
    facts.MODEL_SOURCE,
    *names_in("data", "network", "train"),
]
MODEL_FACTS = [*TRAINING_FACTS, *example_facts(DEV)]
_GRAPH_FACTS = [
    "search",
    facts.LEXICON,
    facts.ALPHABET,
    facts.LM,
    facts.LM_WORDS,
    facts.transcripts(TRAIN),
    facts.KALDI_GRAPH,
    facts.ALIGNMENTS,
    facts.TOPOLOGY,
    "phone_context",
    "min_biphone_count",
]
SEARCH_FACTS = [*_GRAPH_FACTS, *names_in("search", "sweep")]
EVALUATION_FACTS = [*example_facts(DEV), *SEARCH_FACTS]


def step_name(action: str, name: str, *shard: int) -> str:
    return ".".join([action, re.sub(r"[^A-Za-z0-9_-]", "_", name), *map(str, shard)])


class _Planner:
    def __init__(self, options: Options, sizes: Mapping[str, int], guesses: bool) -> None:
        self._options, self._sizes = options, sizes
        self._guessing = [GUESSES] if guesses else []
        self._borrowed = (TRAIN, DEV) if options.egs_dir else ()
        self._decodes = options.decodes
        self.scored = [name for name in sizes if name != TRAIN and self._decodes]
        # The square root keeps shards worth their start-up, and still fills a large machine or a queue.
        self._shards = {
            name: min(math.ceil(math.sqrt(2 * size / _UTTERANCES_PER_SHARD)), size, _MOST_SHARDS)
            for name, size in sizes.items()
        }

    def data(self) -> Step:
        lists = [fact(name) for name in self._sizes for fact in (facts.audio, facts.transcripts)]
        return Step(DATA, "data", "write_data", {"shards": self._shards}, [*lists, facts.PATHS])

    def guesses(self) -> Iterator[Step]:
        if self._guessing:
            depends = [facts.LEXICON, facts.LM_WORDS, *map(facts.pronunciations, (TRAIN, DEV))]
            yield Step(GUESSES, "data", "guess_pronunciations", {}, depends, [DATA])

    def features(self) -> Iterator[Step]:
        for name, shards in self._shards.items():
            if name in self._borrowed:
                continue
            depends = [*feature_facts(name), facts.archives(name)]
            parts = [step_name("features", name, shard) for shard in range(shards)]
            for shard, part in enumerate(parts):
                yield Step(part, "features", "extract", {"name": name, "shard": shard}, depends, [DATA])
            arguments = {"name": name, "shards": shards}
            yield Step(step_name("cmvn", name), "features", "gather", arguments, depends, parts, parts)
            if self._options.ali:
                depends = [*depends, facts.given(name), facts.given_archives(name)]
                after = [step_name("cmvn", name)]
                yield Step(
                    step_name("given", name), "features", "index_given", {"name": name}, depends, after
                )

    def egs(self) -> Iterator[Step]:
        if not self._borrowed:
            depends = [*example_facts(TRAIN), *example_facts(DEV)]
            action = "make_aligned_egs" if self._options.ali else "make_egs"
            after = [*self._features(TRAIN), *self._features(DEV), *self._guessing]
            yield Step(EGS, "egs", action, {}, depends, after)

    def graph(self) -> Iterator[Step]:
        if self._decodes:
            action = "import_graph" if self._options.graph else "make_graph"
            yield Step(GRAPH, "decode", action, {}, _GRAPH_FACTS, [DATA, *self._guessing])

    def training(self) -> Iterator[Step]:
        # The graph comes first, so that a bad LM shows before days of training, not after.
        inputs = [GRAPH if self._decodes else DATA, *([] if self._borrowed else [EGS])]
        yield Step(SCHEDULE, "train", "write_schedule", {}, TRAINING_FACTS, inputs)
        seen = self._sizes[TRAIN] * len(self._options.speeds) * self._options.num_epochs
        blocks = self._options.num_blocks or min(
            math.ceil(max(seen, 1) / _UTTERANCES_PER_BLOCK), _MOST_BLOCKS
        )
        previous = SCHEDULE
        for block in range(1, blocks + 1):
            name = LAST_BLOCK if block == blocks else f"train.{block}_of_{blocks}"
            arguments = {"block": block, "blocks": blocks}
            yield Step(name, "train", "train_block", arguments, TRAINING_FACTS, [previous], on_slots=True)
            previous = name
        yield Step(COMBINE, "combine", "combine", {}, MODEL_FACTS, [previous], [previous], on_slots=True)

    def export(self) -> Iterator[Step]:
        if self._options.ali:
            yield Step("export.nnet2", "combine", "export_nnet2", {}, MODEL_FACTS, [COMBINE], [COMBINE])

    def decoding(self, name: str, shards: int) -> Iterator[Step]:
        forward, depends = step_name("forward", name), [*MODEL_FACTS, *input_facts(name)]
        inputs = [COMBINE, *self._features(name)]
        yield Step(forward, "decode", "forward", {"name": name}, depends, inputs, [COMBINE], on_slots=True)

        depends = [*depends, *SEARCH_FACTS]
        inputs = [forward] if name == DEV else [forward, step_name("hyp", DEV)]
        gathered, whole = step_name("hyp", name), {"name": name, "shards": shards}
        parts = [f"{step_name('search', name)}.{shard + 1}_of_{shards}" for shard in range(shards)]
        for shard, part in enumerate(parts):
            arguments = {**whole, "shard": shard}
            yield Step(part, "decode", "search", arguments, depends, inputs, [forward], part_of=gathered)
        yield Step(gathered, "decode", "gather_hypotheses", whole, depends, parts, [forward])

        depends = [*depends, facts.transcripts(name)]
        yield Step(
            step_name("score", name), "score", "score", {"name": name}, depends, [gathered], [gathered]
        )

    def report(self) -> Step:
        scores = [step_name("score", name) for name in self.scored] or [COMBINE]
        depends = [facts.SETS, facts.KALDI_GRAPH]
        return Step("report.all", "report", "report", {"sets": self.scored}, depends, scores, scores)

    def _features(self, name: str) -> list[str]:
        return [] if name in self._borrowed else [step_name("given" if self._options.ali else "cmvn", name)]
