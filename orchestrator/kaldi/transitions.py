"""Kaldi's transition model, which stands at the start of every `final.mdl`."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.kaldi.stream import FormatError, Reader, encode, encode_text, parse_integer, reading

_NO_PDF = -1
_MOST_PHONES = 1_000_000
# As nnet-train-transitions has them.
_PROBABILITY_FLOOR = 0.01
_FEWEST_VISITS = 5


class HmmState(NamedTuple):
    forward_class: int
    self_loop_class: int
    arcs: list[tuple[int, float]]
    """The state that each transition leads to, and its first probability."""


class Transitions(NamedTuple):
    """Each field is indexed by transition id. Those count from 1, so item 0 means nothing."""

    pdf: NDArray[np.int64]
    phone: NDArray[np.int64]
    source: NDArray[np.int64]
    target: NDArray[np.int64]
    """The state of the phone's HMM that is reached, or -1 if the phone ends."""
    group: NDArray[np.int64]
    """Kaldi's transition state: the probabilities within one add up to 1."""


@dataclass(frozen=True, eq=False)
class TransitionModel:
    hmms: list[list[HmmState]]
    hmm_of_phone: dict[int, int]
    states: list[tuple[int, ...]]
    """Phone, state of its HMM, forward pdf and self-loop pdf."""
    log_probabilities: NDArray[np.float32]

    @cached_property
    def ids(self) -> Transitions:
        rows = [(0, 0, 0, 0, 0)]
        for group, (phone, source, forward_pdf, self_loop_pdf) in enumerate(self.states, 1):
            hmm = self.hmms[self.hmm_of_phone[phone]]
            for target, _ in hmm[source].arcs:
                pdf = self_loop_pdf if target == source else forward_pdf
                rows.append((pdf, phone, source, -1 if target == len(hmm) - 1 else target, group))
        return Transitions(*np.array(rows, np.int64).T)

    @property
    def num_ids(self) -> int:
        return len(self.ids.pdf) - 1

    @property
    def num_pdfs(self) -> int:
        return int(self.ids.pdf.max()) + 1

    @cached_property
    def junctions(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """By transition id, the HMM states that it leaves and reaches. 0 stands for between two phones."""
        ids = self.ids
        first = ids.phone * max(map(len, self.hmms))
        leaves, reaches = (np.where(state > 0, first + state, 0) for state in (ids.source, ids.target))
        return leaves, reaches

    def allows(self, alignment: NDArray[np.int32]) -> bool:
        """Self-loops are passed over, since Kaldi may put them before or after a state's way out."""
        if len(alignment) and not 1 <= alignment.min() <= alignment.max() <= self.num_ids:
            return False
        onward = alignment[self.ids.source[alignment] != self.ids.target[alignment]]
        leaves, reaches = self.junctions
        return np.array_equal(reaches[onward[:-1]], leaves[onward[1:]])

    def has_tree_of(self, other: "TransitionModel") -> bool:
        return np.array_equal(self.ids, other.ids)

    def reestimated(self, counts: NDArray[np.int64]) -> Self:
        """From the count of each transition id in alignments. Rarely visited states stay as they are."""
        group = self.ids.group
        visits = np.bincount(group, counts)[group]
        probabilities = np.maximum(counts, 1e-30)
        for _ in range(3):
            shares = probabilities / np.bincount(group, probabilities)[group]
            probabilities = np.maximum(shares, _PROBABILITY_FLOOR)
        estimates = np.where(visits >= _FEWEST_VISITS, np.log(probabilities), self.log_probabilities)
        return replace(self, log_probabilities=estimates.astype(np.float32))

    def encode(self, *, binary: bool = True) -> bytes:
        plain = all(state.forward_class == state.self_loop_class for hmm in self.hmms for state in hmm)
        items: list[object] = ["<TransitionModel>", "<Topology>"]
        items += self._binary_topology(plain) if binary else self._text_topology(plain)
        name = "Triples" if plain else "Tuples"
        items += ["</Topology>", f"<{name}>", len(self.states)]
        items += [value for state in self.states for value in state[: 3 if plain else 4]]
        items += [f"</{name}>", "<LogProbs>", self.log_probabilities, "</LogProbs>", "</TransitionModel>"]
        return (encode if binary else encode_text)(*items)

    def _binary_topology(self, plain: bool) -> list[object]:
        phones = sorted(self.hmm_of_phone)
        items: list[object] = [phones, [self.hmm_of_phone.get(phone, -1) for phone in range(phones[-1] + 1)]]
        items += [len(self.hmms)] if plain else [-1, len(self.hmms)]
        for hmm in self.hmms:
            items.append(len(hmm))
            for state in hmm:
                items += [*state[: 1 if plain else 2], len(state.arcs)]
                items += [value for arc in state.arcs for value in arc]
        return items

    def _text_topology(self, plain: bool) -> list[object]:
        items: list[object] = []
        for number, hmm in enumerate(self.hmms):
            phones = sorted(phone for phone, own in self.hmm_of_phone.items() if own == number)
            items += ["<TopologyEntry>", "<ForPhones>", *phones, "</ForPhones>"]
            for place, (forward, self_loop, arcs) in enumerate(hmm):
                both = ["<ForwardPdfClass>", forward, "<SelfLoopPdfClass>", self_loop]
                items += ["<State>", place]
                items += [] if forward == _NO_PDF else ["<PdfClass>", forward] if plain else both
                items += [*(item for arc in arcs for item in ("<Transition>", *arc)), "</State>"]
            items.append("</TopologyEntry>")
        return items


def read_transition_model(path: Path) -> TransitionModel:
    """Of a model of any kind: GMM, nnet2 or nnet3."""
    with reading(path) as reader:
        return parse_transition_model(reader, path)


def parse_transition_model(reader: Reader, path: Path) -> TransitionModel:
    if (first := reader.token()) != "<TransitionModel>":
        kind = {"<Nnet3>": "a raw nnet3 network", "<Nnet>": "a raw network"}.get(first, "not a Kaldi model")
        raise InputError(path, None, f"this is {kind}: it has no transition model. Give a final.mdl.")
    reader.expect("<Topology>")
    hmms, hmm_of_phone = _binary_topology(reader) if reader.binary else _text_topology(reader)
    opening = reader.token()
    if opening not in ("<Triples>", "<Tuples>"):
        raise FormatError("the list of transition states is missing")
    states: list[tuple[int, ...]] = []
    for _ in range(reader.count()):
        phone, state, pdf = reader.count(), reader.count(), reader.count()
        states.append((phone, state, pdf, pdf if opening == "<Triples>" else reader.count()))
        if not 0 <= hmm_of_phone.get(phone, -1) < len(hmms) or state >= len(hmms[hmm_of_phone[phone]]):
            raise FormatError(f"the topology has no state {state} for phone {phone}")
    reader.expect(opening.replace("<", "</"))
    reader.expect("<LogProbs>")
    model = TransitionModel(hmms, hmm_of_phone, states, reader.vector())
    if len(model.log_probabilities) != model.num_ids + 1 or not 0 < model.num_pdfs <= model.num_ids:
        raise FormatError("the transition probabilities do not fit the topology")
    if max(hmm_of_phone) > _MOST_PHONES:
        raise FormatError("a phone's number is garbled")
    reader.expect("</LogProbs>")
    reader.expect("</TransitionModel>")
    return model


def _binary_topology(reader: Reader) -> tuple[list[list[HmmState]], dict[int, int]]:
    reader.integers()
    hmm_of_phone = {phone: hmm for phone, hmm in enumerate(reader.integers()) if hmm >= 0}
    count = reader.integer()
    plain = count != -1

    def state() -> HmmState:
        forward = reader.integer()
        self_loop = forward if plain else reader.integer()
        return HmmState(forward, self_loop, [(reader.count(), reader.real()) for _ in range(reader.count())])

    hmms = [[state() for _ in range(reader.count())] for _ in range(count if plain else reader.count())]
    reader.expect("</Topology>")
    return hmms, hmm_of_phone


def _text_topology(reader: Reader) -> tuple[list[list[HmmState]], dict[int, int]]:
    hmms: list[list[HmmState]] = []
    hmm_of_phone: dict[int, int] = {}
    while reader.token() != "</Topology>":
        reader.expect("<ForPhones>")
        hmm_of_phone |= {parse_integer(word): len(hmms) for word in iter(reader.token, "</ForPhones>")}
        hmms.append([_text_state(reader) for _ in iter(reader.token, "</TopologyEntry>")])
    return hmms, hmm_of_phone


def _text_state(reader: Reader) -> HmmState:
    reader.count()
    forward = self_loop = _NO_PDF
    arcs = []
    for token in iter(reader.token, "</State>"):
        if token == "<Transition>":
            arcs.append((reader.count(), reader.real()))
        elif token in ("<PdfClass>", "<ForwardPdfClass>"):
            forward = self_loop = reader.integer()
        elif token == "<SelfLoopPdfClass>":
            self_loop = reader.integer()
        else:
            raise FormatError(f"a state of the topology has {token[:40]!a}")
    return HmmState(forward, self_loop, arcs)
