"""The denominator graph of all phone sequences, and the numerator graph of those that say a transcript."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from orchestrator.base.tensors import Array, read_tensors, write_tensors
from orchestrator.objectives.lfmmi import ChainOptions
from orchestrator.objectives.lfmmi.phone_lm import EDGE, Choice, PhoneLm, Phones, with_pauses, word_choices
from orchestrator.objectives.lfmmi.tree import Tree
from orchestrator.runtime.packing import START, UnitGraph
from orchestrator.units.lexicon import Lexicon

FORMAT_VERSION = 1
_FILE = "chain.safetensors"


@dataclass(frozen=True)
class GraphMaker:
    tree: Tree
    lm: PhoneLm
    words: Sequence[Choice]
    """The ways to say each word that an example's labels can name."""

    @classmethod
    def estimate(
        cls,
        lexicon: Lexicon,
        text: Collection[Sequence[str]],
        vocabulary: Iterable[str],
        options: ChainOptions,
        inherited: Iterable[Sequence[str]] = (),
    ) -> Self:
        """Labels will be places in `vocabulary`."""
        choices = word_choices(lexicon)
        lm = PhoneLm.estimate(choices, text, options.phone_lm_order, options.num_extra_lm_states)
        return cls(
            Tree.estimate(lexicon, text, options, inherited), lm, [choices[word] for word in vocabulary]
        )

    def denominator(self) -> tuple[UnitGraph, Array]:
        """With each state's share of the training text's phones."""
        states: dict[tuple[Phones, int], int] = {}
        leaving: dict[Phones, list[tuple[int, float]]] = defaultdict(list)
        visits: dict[int, float] = defaultdict(float)
        for history, followers in self.lm.counts.items():
            for phone in sorted(followers.keys() - {EDGE}):
                following, unit, weight = self._step(history, phone)
                target = states.setdefault((following, unit), len(states))
                leaving[history].append((target, weight))
                visits[target] += followers[phone]
        arcs = [(START, *arc) for arc in leaving[EDGE,]]
        final = {}
        for (history, _), state in states.items():
            arcs += [(state, *arc) for arc in leaving[history]]
            if EDGE in self.lm.counts[history]:
                final[state] = self.lm.log_probability(history, EDGE)
        shares = np.array(list(visits.values()))
        return UnitGraph.of([unit for _, unit in states], arcs, final), shares / shares.sum()

    def numerator(self, labels: Iterable[int]) -> UnitGraph:
        """Its paths have the weights that they have in the denominator."""
        units: list[int] = []
        arcs = []
        ends: list[tuple[int, Phones]] = [(START, (EDGE,))]
        for choice in with_pauses([self.words[label] for label in labels]):
            # By the phones that are still to be said, so that pronunciations share their endings.
            waiting: dict[Phones, list[tuple[int, Phones]]] = defaultdict(list)
            waiting.update((phones, list(ends)) for phones, _ in choice)
            while rest := max(waiting, key=len):
                states: dict[tuple[Phones, int], int] = {}
                for source, history in waiting.pop(rest):
                    following, unit, weight = self._step(history, rest[0])
                    if (following, unit) not in states:
                        states[following, unit] = len(units)
                        waiting[rest[1:]].append((len(units), following))
                        units.append(unit)
                    arcs.append((source, states[following, unit], weight))
            ends = waiting[()]
        return UnitGraph.of(units, arcs, {end: self.lm.log_probability(past, EDGE) for end, past in ends})

    @cached_property
    def _steps(self) -> dict[tuple[Phones, int], tuple[Phones, int, float]]:
        return {}

    def _step(self, history: Phones, phone: int) -> tuple[Phones, int, float]:
        """The next history, the unit and the weight."""
        if (history, phone) not in self._steps:
            unit, weight = self.tree.unit(history[-1], phone), self.lm.log_probability(history, phone)
            self._steps[history, phone] = self.lm.after(history, phone), unit, weight
        return self._steps[history, phone]

    def write(self, directory: Path) -> Path:
        fields = {
            "phones": self.tree.phones,
            "biphones": self.tree.biphones,
            "order": self.lm.order,
            "counts": [(history, list(followers.items())) for history, followers in self.lm.counts.items()],
            "words": self.words,
        }
        # As bytes in a tensor, the fields have a checksum and no limit on their size.
        tensors = {"json": np.frombuffer(json.dumps(fields).encode(), np.uint8)}
        write_tensors(directory / _FILE, FORMAT_VERSION, tensors, {})
        return directory / _FILE

    @classmethod
    def read(cls, directory: Path) -> Self:
        fields = json.loads(read_tensors(directory / _FILE, FORMAT_VERSION).tensors["json"].tobytes())
        return cls(
            Tree(fields["phones"], [(before, phone) for before, phone in fields["biphones"]]),
            PhoneLm(fields["order"], {tuple(history): dict(each) for history, each in fields["counts"]}),
            [tuple((tuple(phones), share) for phones, share in choice) for choice in fields["words"]],
        )
