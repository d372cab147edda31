"""The decoding graph: CTC's or the chain's topology T, composed with the lexicon L and the grammar G."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import kaldifst

from orchestrator.base.console import warn
from orchestrator.base.files import atomic_writer
from orchestrator.corpus.arpa import SENTENCE_END, SENTENCE_START, ArpaReader, ranked_words
from orchestrator.decode.grammar import grammar_fst
from orchestrator.decode.open_vocabulary import add_spelling
from orchestrator.decode.rescoring import split_model
from orchestrator.decode.symbols import (
    EPSILON,
    GRAPH_FILE,
    PIECES_FILE,
    TOKENS_FILE,
    WORDS_FILE,
    token_symbols,
    word_start_label,
    write_symbols,
)
from orchestrator.errors import InputError, KorchError
from orchestrator.units.lexicon import Lexicon

# In nats, for each place by which a word trails its most frequent homophone.
HOMOPHONE_TIE_COST = 2e-4
# OpenFst's default, 1/1024, would round the tie cost away.
_WEIGHT_QUANTUM = 2**-17
_BLANK = 1
# The exact CTC topology has an arc for each pair of units, which is too many for Chinese characters.
MOST_EXACT_UNITS = 500
_WORDS_SHOWN = 10

_Homophones = dict[tuple[int, ...], list[int]]
"""The labels of the words that each sequence of token labels spells, the most frequent first."""


class Topology(NamedTuple):
    columns: list[str]
    """The names of the scores that the network gives."""
    fst: Callable[[Sequence[int]], kaldifst.StdVectorFst]
    """From those to the units, given the labels that it must pass through."""


def ctc_topology(units: Sequence[str]) -> Topology:
    return Topology(["<blk>", *units], partial(_ctc_topology, len(units) + 1))


def build_graph(
    lexicon: Lexicon,
    lm: Path,
    directory: Path,
    word_counts: Mapping[str, int] | None = None,
    topology: Topology | None = None,
    lm_forms: Mapping[str, str] | None = None,
    most_ngrams: int | None = None,
    new_words: float = 0,
) -> list[Path]:
    """Write the graph and its symbol tables. `word_counts`, of the training text, settles homophone ties.

    The `topology` is CTC's by default.
    `lm_forms` says how the model writes each word, if not as the lexicon does.
    A model of over `most_ngrams` is pruned for the graph, and stored whole for rescoring.
    `new_words` is the probability of a word that the model lacks, which the graph then spells.
    """
    lm_forms = lm_forms or {word: word for word in ranked_words(lm)}
    vocabulary = set(lm_forms)
    words = shared_words(lexicon, lm, vocabulary)
    _warn_of_unpronounced(lexicon, lm, vocabulary)
    word_labels = {word: label for label, word in enumerate(words, 1)}
    backoff_word = len(words) + 1
    tokens = token_symbols(ctc_topology(lexicon.units).columns)

    homophones = _homophones(lexicon, word_labels, word_counts or {})
    # The first stands for backoff, and the others end words that their tokens do not identify.
    disambiguators = range(len(tokens) + 1, len(tokens) + 2 + max(map(len, homophones.values())))
    names, written = {lm_forms[word]: word for word in words}, []
    if most_ngrams is not None and sum(ArpaReader(lm).counts[1:]) > most_ngrams:
        with tempfile.TemporaryDirectory(prefix="korch-") as scratch:
            written = [split_model(lm, names, most_ngrams, small := Path(scratch, "lm.arpa"), directory)]
            graph = grammar_fst(small, word_labels, backoff_word)
    else:
        graph = grammar_fst(lm, {form: word_labels[word] for form, word in names.items()}, backoff_word)
    graph = compose(_lexicon_fst(homophones, disambiguators, backoff_word), graph)
    kaldifst.determinize_star(graph, delta=_WEIGHT_QUANTUM)
    kaldifst.minimize_encoded(graph, delta=_WEIGHT_QUANTUM)
    if new_words:
        add_spelling(graph, lexicon, len(words), disambiguators[0], new_words)
        write_symbols(directory / PIECES_FILE, lexicon.units)
        written.append(directory / PIECES_FILE)
    topology = topology or ctc_topology(lexicon.units)
    graph, tokens = compose(topology.fst(disambiguators), graph), token_symbols(topology.columns)
    kaldifst.arcsort(graph, sort_type="ilabel")

    write_symbols(directory / WORDS_FILE, words)
    write_symbols(directory / TOKENS_FILE, tokens)
    write_fst(directory / GRAPH_FILE, graph)
    return [directory / name for name in (GRAPH_FILE, WORDS_FILE, TOKENS_FILE)] + written


def shared_words(lexicon: Lexicon, lm: Path, vocabulary: set[str]) -> list[str]:
    """The words that can be recognised, sorted. It is an error if there are none."""
    words = sorted(lexicon.pronunciations.keys() & (vocabulary - {SENTENCE_START, SENTENCE_END}))
    # Sharing only <unk> is no better than sharing nothing, unless the model is one of markers.
    if not all(map(_is_marker, words)) or (words and all(map(_is_marker, vocabulary))):
        return words
    if lexicon.alphabet:
        shown = next((f", such as {word!r}" for word in sorted(vocabulary) if not _is_marker(word)), "")
        problem = f"the alphabet can spell none of its words{shown}"
        raise InputError(
            lm, None, f"{problem}. Give a model in the same letters and case as the transcripts."
        )
    in_lexicon = {word.casefold(): word for word in lexicon.pronunciations}
    for word in sorted(vocabulary):
        if not _is_marker(word) and (other_case := in_lexicon.get(word.casefold())):
            fix = f"It has {word!r} where the lexicon has {other_case!r}: use the same case in both."
            break
    else:
        fix = "Give a lexicon and a language model for the same words."
    raise InputError(lm, None, f"none of its words is in the lexicon. {fix}")


def _is_marker(word: str) -> bool:
    return word[0] + word[-1] in ("<>", "[]") or word.lower() in ("-pau-", "!sil")


def _warn_of_unpronounced(lexicon: Lexicon, lm: Path, vocabulary: set[str]) -> None:
    missing = sorted(word for word in vocabulary - lexicon.pronunciations.keys() if not _is_marker(word))
    if missing:
        shown = " ".join(missing[:_WORDS_SHOWN]) + (" ..." if len(missing) > _WORDS_SHOWN else "")
        warn(f"{lm}: {lexicon.lacks} {len(missing):,} of its words, which cannot be recognised: {shown}")


def _homophones(lexicon: Lexicon, word_labels: Mapping[str, int], counts: Mapping[str, int]) -> _Homophones:
    unit_labels = {unit: label for label, unit in enumerate(lexicon.units, _BLANK + 1)}
    columns = len(unit_labels) + 1
    homophones: _Homophones = defaultdict(list)
    for word in sorted(word_labels, key=lambda word: (-counts.get(word, 0), word)):
        for pronunciation in lexicon.pronunciations[word]:
            first, *rest = (unit_labels[unit] for unit in pronunciation)
            homophones[(word_start_label(first, columns), *rest)].append(word_labels[word])
    return homophones


def _lexicon_fst(
    homophones: _Homophones, disambiguators: Sequence[int], backoff_word: int
) -> kaldifst.StdVectorFst:
    fst = kaldifst.StdVectorFst()
    between_words = fst.start = fst.add_state()
    fst.set_final(between_words, 0.0)
    fst.add_arc(between_words, kaldifst.StdArc(disambiguators[0], backoff_word, 0.0, between_words))
    prefixes = {tokens[:length] for tokens in homophones for length in range(1, len(tokens))}
    for tokens, words in homophones.items():
        ambiguous = len(words) > 1 or tokens in prefixes
        for rank, word in enumerate(words):
            labels = (*tokens, disambiguators[rank + 1]) if ambiguous else tokens
            state, output, cost = between_words, word, rank * HOMOPHONE_TIE_COST
            for position, label in enumerate(labels, 1):
                following = between_words if position == len(labels) else fst.add_state()
                fst.add_arc(state, kaldifst.StdArc(label, output, cost, following))
                state, output, cost = following, EPSILON, 0.0
    return fst


def _ctc_topology(columns: int, disambiguators: Sequence[int]) -> kaldifst.StdVectorFst:
    """Its state is the label of the last frame: the same label again continues a token and begins none.

    With many units, tokens begin only from the blank's state, which an epsilon arc leads back to (Miao et
    al., 2015). So a repeated token needs no blank between, and the language model has to judge.
    """
    fst = kaldifst.StdVectorFst()
    states = {label: fst.add_state() for label in range(_BLANK, columns + 1)}
    fst.start = states[_BLANK]
    beginnings = [
        (unit, kaldifst.StdArc(label, label, 0.0, state))
        for unit, state in states.items()
        if unit != _BLANK
        for label in (unit, word_start_label(unit, columns))
    ]
    for last, state in states.items():
        fst.set_final(state, 0.0)
        for label in sorted({_BLANK, last}):
            fst.add_arc(state, kaldifst.StdArc(label, EPSILON, 0.0, states[label]))
        if columns > MOST_EXACT_UNITS and last != _BLANK:
            fst.add_arc(state, kaldifst.StdArc(EPSILON, EPSILON, 0.0, states[_BLANK]))
            continue
        for unit, arc in beginnings:
            if unit != last:
                fst.add_arc(state, arc)
        for disambiguator in disambiguators:
            fst.add_arc(state, kaldifst.StdArc(EPSILON, disambiguator, 0.0, state))
    return fst


def compose(left: kaldifst.StdVectorFst, right: kaldifst.StdVectorFst) -> kaldifst.StdVectorFst:
    kaldifst.arcsort(left, sort_type="olabel")
    kaldifst.arcsort(right, sort_type="ilabel")
    return kaldifst.compose(left, right)


def write_fst(path: Path, fst: kaldifst.StdVectorFst) -> None:
    # OpenFst writes only to a file that it opens itself, and does not say why a write failed.
    with tempfile.NamedTemporaryFile(prefix="korch-") as scratch:
        if not kaldifst.StdConstFst(fst).write(scratch.name):
            raise KorchError(f"cannot write {scratch.name}. Free some space there, or set TMPDIR.")
        with atomic_writer(path) as stream:
            shutil.copyfileobj(scratch, stream)
