"""Which unit stands for a phone after another. Unit u has pdf 2u for its first frame, then 2u + 1."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from orchestrator.objectives.lfmmi import ChainOptions
from orchestrator.objectives.lfmmi.phone_lm import EDGE, SILENCE, PhoneLm, word_choices
from orchestrator.runtime.packing import PDFS_PER_UNIT
from orchestrator.units import SILENCE_NAME
from orchestrator.units.lexicon import Lexicon

# That makes about as many pdfs as Kaldi's large chain models have.
_MOST_BIPHONES = 3000


@dataclass(frozen=True)
class Tree:
    """Unit p serves phone p wherever it has no biphone. The biphones' units come after those."""

    phones: Sequence[str]
    """Their names, from silence."""
    biphones: Sequence[tuple[int, int]]
    """Each is the phone before, and the phone."""

    @classmethod
    def estimate(
        cls,
        lexicon: Lexicon,
        text: Iterable[Sequence[str]],
        options: ChainOptions,
        inherited: Iterable[Sequence[str]] = (),
    ) -> Self:
        """The `inherited` biphones, by name, have units however rare they are."""
        phones = [SILENCE_NAME, *lexicon.units]
        if options.phone_context == "monophone":
            return cls(phones, [])
        contexts: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for (before,), followers in PhoneLm.estimate(word_choices(lexicon), text, 2).counts.items():
            for phone in followers.keys() - {SILENCE, EDGE}:
                contexts[phone][max(before, SILENCE)] += followers[phone]
        number = {phone: place for place, phone in enumerate(phones)}
        kept = {(number[a], number[b]) for a, b in inherited if a in number and number.get(b)}
        frequent = [(-math.inf, *biphone) for biphone in kept]
        for phone, counts in contexts.items():
            shared = 0.0
            for count, before in sorted((count, before) for before, count in counts.items()):
                if (before, phone) in kept:
                    continue
                # The phone's own unit needs data too, as it serves the contexts that training never saw.
                if min(count, shared) < options.min_biphone_count:
                    shared += count
                else:
                    frequent.append((-count, before, phone))
        return cls(phones, sorted((before, phone) for _, before, phone in sorted(frequent)[:_MOST_BIPHONES]))

    @cached_property
    def _units(self) -> dict[tuple[int, int], int]:
        return {biphone: unit for unit, biphone in enumerate(self.biphones, len(self.phones))}

    def unit(self, before: int, phone: int) -> int:
        """The start of an utterance counts as silence."""
        return self._units.get((max(before, SILENCE), phone), phone)

    @property
    def unit_phones(self) -> list[int]:
        return [*range(len(self.phones)), *(phone for _, phone in self.biphones)]

    @property
    def num_pdfs(self) -> int:
        return PDFS_PER_UNIT * (len(self.phones) + len(self.biphones))


def biphone_names(units: Sequence[str], biphones: Iterable[Sequence[int]]) -> list[tuple[str, str]]:
    phones = [SILENCE_NAME, *units]
    return [(phones[before], phones[phone]) for before, phone in biphones]
