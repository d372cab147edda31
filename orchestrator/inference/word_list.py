"""A user's list of words and phrases, made into a graph that favours them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.text import TextForm, case_of, compose
from orchestrator.decode.favoured import MOST_WAYS, Ways, write_favouring
from orchestrator.decode.graph import ctc_topology
from orchestrator.decode.symbols import TOKENS_FILE, WORDS_FILE, read_symbols, token_symbols
from orchestrator.errors import InputError, KorchError
from orchestrator.inference.alignment.frames import Outputs
from orchestrator.inference.alignment.pronouncing import Pronouncer
from orchestrator.inference.model import Model
from orchestrator.recipe.init_model import InitModel
from orchestrator.registry import OBJECTIVES
from orchestrator.units import WORD_END

MOST_ENTRIES = 10_000
_LONGEST_ENTRY = 200


class _Entry(NamedTuple):
    line: int
    words: list[str]
    sounds: list[str]
    """Phones, or words that sound like it, if they are given."""


def favour(model: Model, listed: Path | Iterable[str], boost: float, directory: Path) -> None:
    """Writes the graph to `directory`. `listed` is a file, or its lines."""
    if not 1 <= boost < math.inf:
        raise KorchError(f"the boost is {boost:g}. Give how many times as likely the words are, from 1 up.")
    if model.search.kind == "greedy":
        raise KorchError(
            "a greedy search has no graph to add words to. Run the experiment with search=beam, "
            "which only decodes again."
        )
    source, lines = (
        (listed, read_lines(listed)) if isinstance(listed, Path) else ("words", enumerate(listed, 1))
    )
    known = read_symbols(model.graph / WORDS_FILE)[1:]
    case = case_of(known)
    form = TextForm(case, "keep", TextForm.of([known], case, "keep").turkic, model.search.unspaced)
    entries = _parse(source, lines, form, set(known))
    phrases = sorted({tuple(entry.words) for entry in entries})
    if model.search.kind == "hmm":
        _require_known(source, entries, set(known))
        write_favouring(model.graph, directory, phrases, boost, {}, 0, None)
        return
    description = InitModel.read(model.network).with_outputs()
    units = description["units"]
    topology = OBJECTIVES[description["objective"]].trained_topology(description) or ctc_topology(units)
    if token_symbols(topology.columns) != read_symbols(model.graph / TOKENS_FILE)[1:]:
        raise KorchError(
            f"objective={description['objective']} has no trained_topology, so it takes no words."
        )
    ways = _pronounce(source, entries, model, units)
    write_favouring(model.graph, directory, phrases, boost, ways, len(units), topology)


def _parse(
    source: Path | str, lines: Iterable[tuple[int, str]], form: TextForm, known: set[str]
) -> list[_Entry]:
    entries: list[_Entry] = []
    for number, line in lines:
        written, _, sounds = compose(line.strip()).partition("\t")
        if len(line) > _LONGEST_ENTRY:
            problem = f"the line has over {_LONGEST_ENTRY} characters. Write one word or phrase on each."
            raise InputError(source, number, problem)
        if len(entries) == MOST_ENTRIES:
            problem = (
                f"the list has over {MOST_ENTRIES:,} entries. Give so much text to training, as lm_text."
            )
            raise InputError(source, number, problem)
        if sounds and len(written.split()) > 1:
            problem = "only a single word can have its sounds after a tab. Give each word a line of its own."
            raise InputError(source, number, problem)
        forms = ([word] if sounds or word in known else form.words(word) for word in written.split())
        if words := list(chain.from_iterable(forms)):
            entries.append(_Entry(number, words, sounds.split()))
    if not entries:
        raise InputError(source, None, "the list is empty. Write one word or phrase on each line.")
    return entries


def _require_known(source: Path | str, entries: Iterable[_Entry], known: set[str]) -> None:
    for line, words, sounds in entries:
        if sounds or len(words) > 1 or words[0] not in known:
            problem = f"a Kaldi graph can only favour single words that it has, and not {' '.join(words)!r}"
            raise InputError(source, line, f"{problem}. Add it to lang, and run utils/mkgraph.sh again.")


def _pronounce(
    source: Path | str, entries: Sequence[_Entry], model: Model, units: Sequence[str]
) -> Mapping[str, Ways]:
    outputs, has_phones = Outputs(units), WORD_END not in units
    phones = {name: unit for unit, name in enumerate(units, 1) if has_phones}
    told = {entry.words[0] for entry in entries if entry.sounds}

    def wanted(entry: _Entry) -> list[str]:
        if entry.sounds:
            return [] if phones.keys() >= set(entry.sounds) else entry.sounds
        return [word for word in entry.words if word not in told]

    pronouncer = Pronouncer(model.graph, outputs, model.search.unspaced)
    found = pronouncer.ways(set(chain.from_iterable(map(wanted, entries))))
    ways: dict[str, list[Sequence[int]]] = {}
    for entry in entries:
        for word in wanted(entry):
            if outputs.any_speech in found[word][0]:
                fix = "Give the word a line of its own, with a tab and then words that sound like it"
                fix += f", or its phones out of these: {' '.join(units)}" if has_phones else "."
                raise InputError(source, entry.line, f"the model cannot tell how {word!r} is said. {fix}")
        if not entry.sounds:
            ways |= {word: list(found[word]) for word in wanted(entry)}
            continue
        parts = [found[word] for word in wanted(entry)] or [[(phones[name],)] for name in entry.sounds]
        own = (tuple(chain.from_iterable(way)) for way in islice(product(*parts), MOST_WAYS))
        ways.setdefault(entry.words[0], []).extend(own)
    return ways
