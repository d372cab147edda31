"""The search, on scores that are made up so that the truth is known."""

from itertools import groupby, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.corpus.utterance import Utterance
from orchestrator.inference.alignment.boundaries import UNIT, Refiner
from orchestrator.inference.alignment.draft import Draft
from orchestrator.inference.alignment.frames import Outputs
from orchestrator.inference.alignment.tracking import Tracker
from orchestrator.inference.alignment.viterbi import best_path, fewest_frames

STEP = 0.06
NAMES = [f"p{unit}" for unit in range(1, 21)]
CTC = Outputs(NAMES)
# Each phone has its own unit, and p1 has a biphone too.
CHAIN = Outputs(NAMES, [f"{name}/{pdf}" for name in ["<sil>", *NAMES, "p1"] for pdf in (0, 1)])
each_topology = pytest.mark.parametrize("outputs", [CTC, CHAIN], ids=["ctc", "chain"])


def made_up_text(seed, count):
    random = np.random.default_rng(seed)
    return [[tuple((random.permutation(20)[: random.integers(2, 6)] + 1).tolist())] for _ in range(count)]


def say(outputs, spoken):
    """A number stands for so many frames of silence. Gives the frames, and the first of each item."""
    labels, firsts = [], []
    for item in spoken:
        firsts.append(len(labels))
        labels += [0] * item if isinstance(item, int) else [*item[0], 0]
    labels, random = np.array(labels), np.random.default_rng(0)
    scores = random.normal(-9, 1, (len(labels), 21 if outputs is CTC else 44))
    if outputs is CTC:
        scores[np.arange(len(labels)), labels] = 0
    else:
        scores[np.arange(len(labels)), 2 * np.where(labels == 1, 21, labels)] = 0
    return outputs.frames(scores, STEP * np.arange(len(labels))), firsts


def follow(outputs, text, spoken):
    frames, firsts = say(outputs, spoken)
    pieces = (frames.cut(slice(first, first + 137)) for first in range(0, len(frames.units), 137))
    found, _ = Tracker(text, outputs, STEP).follow(pieces)
    return {each.word: each.first for each in found}, firsts


def finished(outputs, text, spoken):
    frames, _ = say(outputs, spoken)
    found = best_path(text, frames, outputs)
    draft = Draft([f"w{place}" for place in range(len(text))], text, found, frames, outputs, STEP)
    return draft.finished(Utterance("id", "id", ()), STEP * len(frames.units), False)


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=3), min_size=1, max_size=2), st.integers(0, 99)
)
def test_a_word_takes_the_best_of_all_ctc_paths_of_its_pronunciations(ways, seed):
    outputs, ways = Outputs(["a", "b"]), list(map(tuple, ways))
    scores = np.random.default_rng(seed).uniform(-1, 0, (5, 3))
    frames = outputs.frames(scores, np.arange(5))
    (found,) = best_path([ways], frames, outputs)
    path = np.zeros(5, int)
    for unit, first, end in found.units:
        path[first:end] = unit

    def read(labels):
        return tuple(label for label, _ in groupby(labels) if label)

    fitting = [each for each in product(range(3), repeat=5) if read(each) in ways]
    assert read(path) in ways
    assert scores[range(5), path].sum() == pytest.approx(
        max(scores[range(5), each].sum() for each in fitting)
    )
    assert fewest_frames(ways, outputs) == min(len(np.trim_zeros(each)) for each in fitting)


@each_topology
def test_a_right_text_has_its_times_and_no_misfit(outputs):
    text = made_up_text(0, 6)
    spoken = [5, *text[:3], 20, *text[3:]]
    alignment, firsts = finished(outputs, text, spoken), say(outputs, spoken)[1]
    assert [word.start for word in alignment.words] == pytest.approx(STEP * np.delete(firsts, [0, 4]))
    assert [phone.text for phone in alignment.phones] == [f"p{unit}" for (way,) in text for unit in way]
    assert min(word.confidence for word in alignment.words) > 0.99 and not alignment.misfits


@each_topology
def test_a_wrong_word_and_speech_with_no_text_are_misfits_that_move_no_other_word(outputs):
    text, others = made_up_text(0, 10), [[(1, 2, 3, 4, 5)], [(6, 7, 8, 9)], [(10, 11, 12)]]
    spoken = [*text[:2], others[0], *text[3:8], *others[1:], *text[8:]]
    alignment, firsts = finished(outputs, text, spoken), say(outputs, spoken)[1]
    right = alignment.words[:2] + alignment.words[3:]
    assert [word.start for word in right] == pytest.approx(STEP * np.delete(firsts, [2, 8, 9]))
    assert {(each.words.start, each.words.stop) for each in alignment.misfits} == {(2, 3), (8, 8)}
    assert alignment.words[2].confidence < 0.1 < 0.9 < min(word.confidence for word in right)


@each_topology
def test_a_word_with_no_pronunciation_takes_the_speech_in_its_place(outputs):
    text = made_up_text(0, 3)
    alignment = finished(
        outputs, [text[0], [(outputs.any_speech,)], text[2]], [text[0], 9, text[1], 9, text[2]]
    )
    first = len(text[0][0]) + 10
    assert alignment.words[1][1:] == pytest.approx((STEP * first, STEP * (first + len(text[1][0])), 0.5))
    assert not alignment.misfits and [phone.text for phone in alignment.phones].count("<spn>") == 1


@each_topology
def test_a_long_text_is_followed_past_silence_speech_with_no_text_and_text_that_is_not_said(outputs):
    text, extra = made_up_text(0, 1500), made_up_text(1, 150)
    said = [*range(30, 200), *range(220, 300), *range(1100, 1400)]
    spoken = [text[place] for place in said]
    spoken[400:400], spoken[100:100] = extra, [1200]
    found, firsts = follow(outputs, text, spoken)
    del firsts[401:551], firsts[100]
    assert found == dict(zip(said, firsts, strict=True))


def test_words_that_noise_hides_are_placed_between_their_neighbours():
    text = made_up_text(0, 400)
    frames, firsts = say(CTC, text)
    scores = frames.scores[:, :-1, 0]
    # For over a window, a pause is likelier than any unit.
    scores[firsts[100] : firsts[250], 0] = 4
    found, _ = Tracker(text, CTC, STEP).follow([CTC.frames(scores, frames.seconds)])
    assert [each.first for each in found] == firsts


def test_neither_a_preview_nor_a_phrase_that_is_nearer_leads_it_astray():
    text = made_up_text(0, 1000)
    text[150:160] = text[810:820]
    said = [*range(100), *range(800, 1000)]
    found, firsts = follow(CTC, text, [*text[900:940], 300, *(text[place] for place in said)])
    assert found == dict(zip(said, firsts[41:], strict=True))


@each_topology
def test_nothing_is_found_in_other_speech_or_in_none(outputs):
    for spoken in (made_up_text(1, 150), [700], [0]):
        frames, _ = say(outputs, [*spoken, 1])
        assert Tracker(made_up_text(0, 300), outputs, STEP).follow([frames])[0] == []


def test_marks_spread_to_the_edges_of_their_sounds_in_a_recording_of_several_batches(monkeypatch):
    monkeypatch.setattr("orchestrator.inference.alignment.boundaries._BATCH", 3000)
    random = np.random.default_rng(0)
    sounds, labels, marks, truth = random.normal(0, 3, (6, 13)), [], [], []
    sounds[:, 0] = [-30, 0, 0, 0, 0, 0]
    for word in range(150):
        labels += [0] * random.choice([15, 30, 130])
        for unit in random.permutation(5)[:2] + 1:
            first, length = len(labels), random.integers(8, 20)
            labels += [unit] * length
            mark = first + random.integers(length - 2)
            marks.append((word, unit, mark / 100, (mark + 3) / 100))
            truth.append((first / 100, len(labels) / 100))
    cepstra = (sounds[labels + [0] * 20] + random.normal(0, 1, (len(labels) + 20, 13))).astype(np.float32)
    units, refiner = np.array(marks, UNIT), Refiner(6, 0.03)

    def share_within(seconds):
        return np.mean(abs(np.column_stack([units["start"], units["end"]]) - truth) < seconds)

    # The first unit of a word is marked before the pause.
    early = next(row for row in range(2, len(units), 2) if truth[row][0] - truth[row - 1][1] > 1)
    units["start"][early], units["end"][early] = truth[early - 1][1] + np.array([0, 0.03])
    assert share_within(0.045) < 0.6
    refiner.add(units, np.array_split(cepstra, 11))
    refiner.flush()
    assert units["start"][early] == pytest.approx(truth[early][0], abs=0.045)
    assert share_within(0.045) > 0.98 and (units["end"][:-1] <= units["start"][1:]).all()
