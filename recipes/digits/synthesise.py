"""Make `data/` again with espeak-ng: `python recipes/digits/synthesise.py`.

The speech is the same on every run of one espeak-ng (1.51 made the committed files). The bytes are not,
because each Ogg stream gets a random serial number.
"""

import io
import math
import random
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from orchestrator.corpus.data_dir import write_data_dir
from orchestrator.corpus.utterance import Utterance

DATA = Path(__file__).resolve().parent / "data"
SEED = 0
RATE = 16_000
# About 16 kbit/s, which keeps the corpus under 3 MB.
OPUS_COMPRESSION = 0.96

LEXICON = {
    "ZERO": "Z IH R OW",
    "ONE": "W AH N",
    "TWO": "T UW",
    "THREE": "TH R IY",
    "FOUR": "F AO R",
    "FIVE": "F AY V",
    "SIX": "S IH K S",
    "SEVEN": "S EH V AH N",
    "EIGHT": "EY T",
    "NINE": "N AY N",
}
# Not `en-gb`: under that name espeak-ng ignores the variant, and every speaker would have one voice.
ACCENTS = ("en-us", "en", "en-us-nyc", "en-gb-x-rp")
# espeak-ng's variants, without its robots and whispers.
TRAIN_VOICES = (
    "Alex", "Andrea", "Andy", "Annie", "Denis", "Diogo", "Gene", "Henrique", "Hugo", "Jacky", "Lee", "Mario",
    "Michael", "Mike", "Nguyen", "adam", "anika", "antonio", "aunty", "belinda", "benjamin", "boris", "david",
    "ed", "edward", "f1", "f2", "f4", "f5", "gustave", "iven", "klatt", "m1", "m2", "m4", "m5", "m7", "max",
    "robert", "steph",
)  # fmt: skip
TEST_VOICES = ("f3", "linda", "m3", "m6", "michel", "miguel", "quincy", "travis")
UTTERANCES_PER_VOICE = 13

Samples = NDArray[np.float32]


def main() -> None:
    shutil.rmtree(DATA, ignore_errors=True)
    write_data_dir(DATA / "train", [each for voice in TRAIN_VOICES for each in save_as_one_recording(voice)])
    write_data_dir(DATA / "test", [each for voice in TEST_VOICES for each in save_as_clips(voice)])
    (DATA / "lexicon.txt").write_text("".join(f"{word} {LEXICON[word]}\n" for word in sorted(LEXICON)))
    (DATA / "lm.arpa").write_text(unigram_arpa())


def save_as_one_recording(voice: str) -> Iterator[Utterance]:
    """Ogg's headers are a quarter of a short clip, so the training voices are cut by `segments`."""
    clips = list(speak_all(voice))
    audio = f"audio/{voice.lower()}.ogg"
    save(DATA / "train" / audio, np.concatenate([samples for _, samples in clips]))
    start = 0
    for utterance, samples in clips:
        yield replace(utterance, audio=audio, segment=(start / RATE, (start + len(samples)) / RATE))
        start += len(samples)


def save_as_clips(voice: str) -> Iterator[Utterance]:
    """A file each, which `korch transcribe` can be tried on."""
    for utterance, samples in speak_all(voice):
        audio = f"audio/{utterance.id}.ogg"
        save(DATA / "test" / audio, samples)
        yield replace(utterance, audio=audio)


def speak_all(voice: str) -> Iterator[tuple[Utterance, Samples]]:
    chance = random.Random(f"{SEED} {voice}")
    for number in range(UTTERANCES_PER_VOICE):
        words = tuple(chance.choices(list(LEXICON), k=chance.randint(1, 5)))
        speaker = voice.lower()
        yield Utterance(f"{speaker}-{number:02}", speaker, words), speak(voice, words, chance)


def speak(voice: str, words: tuple[str, ...], chance: random.Random) -> Samples:
    options = {
        "-v": f"{chance.choice(ACCENTS)}+{voice}",
        "-s": chance.randint(135, 185),  # words a minute
        "-p": chance.randint(35, 65),  # pitch, of 99
        "-g": chance.randint(0, 4),  # gap between words, in 10 ms
        "-a": 60,  # quiet enough that the loud variants do not clip
    }
    flags = [str(item) for option in options.items() for item in option]
    command = ["espeak-ng", "--stdout", "-z", *flags, " ".join(words).lower()]
    wav = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    speech, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    speech = soxr.resample(speech, rate, RATE)
    speech *= chance.uniform(0.3, 0.7) / np.abs(speech).max()

    # Silence at both ends, up to a whole number of 10 ms frames, and a noise floor as a microphone has.
    frame = RATE // 100
    before, after = frame * chance.randint(10, 25), frame * chance.randint(10, 25) + -len(speech) % frame
    padded = np.pad(speech, (before, after))
    noise = np.random.default_rng(chance.getrandbits(64)).standard_normal(len(padded), np.float32)
    return np.asarray(padded + chance.uniform(0.0005, 0.002) * noise, np.float32)


def save(path: Path, samples: Samples) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, RATE, subtype="OPUS", compression_level=OPUS_COMPRESSION)


def unigram_arpa() -> str:
    """Digits are equally likely, and a string has three of them on average."""
    probabilities = {"</s>": 1 / 4} | dict.fromkeys(sorted(LEXICON), 3 / 4 / len(LEXICON))
    unigrams = ["-99\t<s>", *(f"{math.log10(p):.6f}\t{word}" for word, p in probabilities.items())]
    return "\n".join(["\\data\\", f"ngram 1={len(unigrams)}", "", "\\1-grams:", *unigrams, "", "\\end\\", ""])


if __name__ == "__main__":
    main()
