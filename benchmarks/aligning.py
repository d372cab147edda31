"""`korch align` with a model of AN4: its word boundaries, the wrong words that it finds, and long recordings.

.venv/bin/python -m benchmarks.aligning [EXP [PARTS]]

PARTS is some of boundaries,alone,misfits,10,60. A number is a recording of so many minutes.
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from random import Random

import numpy as np
import soundfile

from benchmarks.harness import Comparison, Lacking, run_benchmark, shared_data
from benchmarks.measure import Cost, measure
from orchestrator.corpus.audio import AudioReader, estimate_seconds
from orchestrator.corpus.data_dir import read_data_dir, write_data_dir
from orchestrator.corpus.table import read_table
from orchestrator.corpus.utterance import Utterance
from orchestrator.kaldi.alignments import alignment_files, read_alignments
from orchestrator.kaldi.transitions import read_transition_model

RATE = 16_000
Times = dict[str, list[tuple[float, float]]]


def kaldis_times(kaldi: Path) -> Times:
    """As ali-to-phones cuts them. Silence is a phone of no word."""
    ids = read_transition_model(kaldi / "exp/tri3_ali/final.mdl").ids
    places = read_table(kaldi / "data/lang/phones/word_boundary.int", str)
    times: Times = defaultdict(list)
    for path in alignment_files(kaldi / "exp/tri3_ali"):
        for key, frames in read_alignments(path):
            starts = np.flatnonzero((ids.source[frames] == 0) & (ids.target[frames] != 0)).tolist()
            for first, end in pairwise([*starts, len(frames)]):
                place = places[str(ids.phone[frames[first]])]
                if place != "nonword":
                    start = first / 100 if place in ("begin", "singleton") else times[key].pop()[0]
                    times[key].append((start, end / 100))
    return times


def align(*arguments: object) -> tuple[Times, Cost]:
    cost, times = measure(["korch", "align", *arguments]), defaultdict(list)
    for key, _, start, duration, *_ in map(str.split, cost.output.splitlines()):
        times[key].append((float(start), float(start) + float(duration)))
    return times, cost


def share_within(seconds: float, found: object, expected: object) -> float:
    return round(100 * float(np.mean(abs(np.array(found) - np.array(expected)) < seconds + 1e-4)), 1)


def within(found: object, expected: object) -> str:
    wide, narrow = (share_within(seconds, found, expected) for seconds in (0.05, 0.02))
    return f"{wide}% within 50 ms, {narrow}% within 20"


def boundaries(exp: str, train: list[Utterance], reference: Times, scratch: Path) -> tuple[str, Cost]:
    write_data_dir(scratch / "train", train)
    times, cost = align(exp, scratch / "train")
    # The aligner's settings were chosen on every third speaker.
    others = set(sorted({each.speaker for each in train})[::3]).symmetric_difference(u.speaker for u in train)
    figures = []
    for name, own in (("all", train), ("the other speakers", [u for u in train if u.speaker in others])):
        both = [[span for each in own for span in source[each.id]] for source in (times, reference)]
        figures.append(f"{name}: {within(*both)}")
    return f"{'; '.join(figures)}; {cost.cpu_seconds:.1f} CPU s", cost


def alone(exp: str, reference: Times) -> str:
    """The dev set, whose speakers are neither trained on nor among those that the stored sounds come from."""
    from orchestrator.inference import Aligner

    aligner, clips = Aligner(exp), read_data_dir(Path(exp, "data/dev"))
    found = [word[1:3] for each in clips for word in aligner.file(each.audio, " ".join(each.words)).words]
    both = found, [span for each in clips for span in reference[each.id]]
    return f"{len(clips)} clips: {within(*both)}"


def misfits(exp: str, utterances: list[Utterance], lexicon: Path, scratch: Path) -> str:
    """One word of an utterance gives way to one of the text, by frequency, that is not pronounced alike."""
    random, words, ways = Random(0), [word for each in utterances for word in each.words], defaultdict(set)
    for word, _, *phones in map(str.split, lexicon.read_text().splitlines()):
        ways[word].add(tuple(phones))
    changed = {}
    for each in random.sample(utterances, round(0.05 * len(utterances))):
        place = random.randrange(len(each.words))
        wrong = random.choice([word for word in words if ways[word].isdisjoint(ways[each.words[place]])])
        changed[each.id] = replace(each, words=(*each.words[:place], wrong, *each.words[place + 1 :]))
    write_data_dir(scratch / "wrong", [changed.get(each.id, each) for each in utterances])
    align(exp, scratch / "wrong", "--misfits", scratch / "misfits.tsv")
    rows = (scratch / "misfits.tsv").read_text().splitlines()[1:]
    worst = {row.split()[0] for row in rows[: len(utterances) // 10]}
    return f"{len(worst & changed.keys())} of {len(changed)} are among the worst 10%"


def long_recording(
    exp: str, train: list[Utterance], unsaid: list[str], reference: Times, minutes: int, scratch: Path
) -> tuple[str, Cost]:
    """Clips with pauses between. A twentieth is silence, as much has no text, and some text is not said."""
    random, words, expected, reader = np.random.default_rng(0), [], {}, AudioReader()
    total, events = 60 * minutes * RATE, {"silence": 0.2, "unsaid": 0.7}
    with soundfile.SoundFile(scratch / "long.wav", "w", RATE, 1) as sound:
        for each in train:
            if (share := sound.frames / total) >= 1:
                break
            if share >= events.get("silence", 1):
                del events["silence"]
                sound.write(random.normal(0, 3e-4, total // 20))
            if share >= events.get("unsaid", 1):
                del events["unsaid"]
                words += unsaid
            if not 0.45 < share < 0.5:
                spans = np.array(reference[each.id]) + sound.frames / RATE
                expected.update(enumerate(spans, len(words)))
                words += each.words
            sound.write(reader.read(each).samples / 32768)
            sound.write(random.normal(0, 3e-4, random.integers(2 * RATE)))
        seconds = sound.frames / RATE
    (scratch / "long.txt").write_text(" ".join(words))
    times, cost = align(exp, scratch / "long.wav", "--segments", scratch / f"segments{minutes}")
    both = [times["long"][place] for place in expected], list(expected.values())
    invented = sum(start < end for place, (start, end) in enumerate(times["long"]) if place not in expected)
    kept = sum(len(each.words) for each in read_data_dir(scratch / f"segments{minutes}"))
    return (
        f"{seconds / 60:.1f} minutes, {cost.cpu_seconds:.1f} CPU s, {cost.megabytes:.0f} MB; "
        f"{share_within(0.05, *both)}% within 50 ms, {share_within(0.5, *both)}% within 500; "
        f"{invented} of {len(unsaid)} unsaid words have times; "
        f"the segments have {kept} of {len(expected)} words"
    ), cost


def main(exp: str = "exp/an4_chain", parts: str = "boundaries,alone,misfits,10,60") -> Comparison:
    kaldi = shared_data() / "kaldi-an4"
    if not Path(exp).is_dir():
        raise Lacking(f"needs a finished experiment of AN4 in {exp}; recipe=an4_chain makes one")
    train, test = (
        [replace(each, features=None) for each in read_data_dir(kaldi / f"data/{name}_hires")]
        for name in ("train", "test")
    )
    reference, details, speeds = kaldis_times(kaldi), {}, []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for part in parts.split(","):
            if part == "misfits":
                lexicon = kaldi / "data/lang/phones/align_lexicon.txt"
                details["wrong words, training set"] = misfits(exp, train, lexicon, scratch)
                details["wrong words, test set"] = misfits(exp, test, lexicon, scratch)
            elif part == "alone":
                details["each dev clip alone"] = alone(exp, reference)
            elif part == "boundaries":
                details[part], cost = boundaries(exp, train, reference, scratch)
                speeds.append(cost.cpu_seconds * 60 / sum(map(estimate_seconds, train)))
            else:
                unsaid = [word for each in test for word in each.words]
                details[f"{part} minutes"], cost = long_recording(
                    exp, train, unsaid, reference, int(part), scratch
                )
                speeds.append(cost.cpu_seconds / int(part))
    contestants = {"korch": speeds or [float("nan")], "speech": [60]}
    return Comparison("seconds for a minute", contestants, more_is_better=False, details=details)


if __name__ == "__main__":
    run_benchmark(main)
