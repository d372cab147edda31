"""What takes the place of CTC's topology in a chain model's decoding graph."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import kaldifst

from orchestrator.decode.graph import MOST_EXACT_UNITS, Topology
from orchestrator.decode.symbols import EPSILON, pdf_symbol, word_start_label
from orchestrator.objectives.lfmmi.phone_lm import SILENCE
from orchestrator.objectives.lfmmi.tree import Tree
from orchestrator.runtime.packing import PDFS_PER_UNIT


def topology_of(tree: Tree) -> Topology:
    names = [tree.phones[phone] for phone in tree.unit_phones]
    symbols = [pdf_symbol(names[pdf // PDFS_PER_UNIT], pdf) for pdf in range(tree.num_pdfs)]
    return Topology(symbols, partial(chain_topology, tree))


def chain_topology(tree: Tree, disambiguators: Sequence[int]) -> kaldifst.StdVectorFst:
    """From pdfs to phones, with optional silence before each word and after the last. Its state is a unit.

    With many phones, a state has arcs only for its biphones, and an epsilon arc to one that has them for
    every phone's own unit. So that unit may also be taken where a biphone exists.
    """
    fst = kaldifst.StdVectorFst()
    phones = [*tree.unit_phones, SILENCE]
    states = [fst.add_state() for _ in phones]
    fst.start = states[-1]
    spoken = range(SILENCE + 1, len(tree.phones))

    def begin(state: int, phone: int, unit: int, *, within_word: bool = True) -> None:
        pdf, token = PDFS_PER_UNIT * unit + 1, phone + 1
        first = word_start_label(pdf, tree.num_pdfs), word_start_label(token, len(tree.phones))
        fst.add_arc(state, kaldifst.StdArc(*first, 0.0, unit))
        if within_word:
            fst.add_arc(state, kaldifst.StdArc(pdf, token, 0.0, unit))

    followers = defaultdict(list)
    if shared := len(tree.phones) > MOST_EXACT_UNITS and fst.add_state():
        for phone in spoken:
            begin(shared, phone, phone)
        for before, phone in tree.biphones:
            followers[before].append(phone)
    for state, before in zip(states, phones, strict=True):
        fst.set_final(state, 0.0)
        if state != fst.start:
            fst.add_arc(state, kaldifst.StdArc(PDFS_PER_UNIT * state + 2, EPSILON, 0.0, state))
        if state != SILENCE:
            fst.add_arc(state, kaldifst.StdArc(PDFS_PER_UNIT * SILENCE + 1, EPSILON, 0.0, SILENCE))
            for disambiguator in disambiguators:
                fst.add_arc(state, kaldifst.StdArc(EPSILON, disambiguator, 0.0, state))
        if shares := shared and before != SILENCE:
            fst.add_arc(state, kaldifst.StdArc(EPSILON, EPSILON, 0.0, shared))
        for phone in followers[before] if shares else spoken:
            begin(state, phone, tree.unit(before, phone), within_word=before != SILENCE)
    return fst
