"""CMU Census (AN4): 948 training and 130 test utterances of spelt names, numbers and commands."""

import re
from pathlib import Path

from orchestrator.corpus.download import Download
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.utterance import Corpus, Utterance
from orchestrator.errors import InputError, KorchError

DOWNLOAD = Download(
    url="https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.tar.gz",
    checksum="8586a93878fd71cd830493dfdabec60ab1f8a8669d2d02763824a4b9f1409f59",
    folder="an4",
    keep=("LICENSE", "etc/an4.dic", "etc/an4.lm", "etc/*.fileids", "etc/*.transcription", "wav/*.wav"),
)

_FIX = "Give corpus= a whole copy of github.com/cmusphinx/an4, or leave it out to download one."
# <s> YES </s> (an251-fash-b)
_TRANSCRIPT = re.compile(r"(?P<words>.*)\((?P<name>(?P<prompt>\w+)-(?P<speaker>\w+)-(?P<microphone>\w+))\)")


def prepare(corpus: Path | None) -> Corpus:
    if corpus is None:
        raise KorchError("the an4 recipe needs its corpus. Give corpus=DIR.")
    if not (corpus / "etc/an4_train.fileids").is_file():
        problem = (
            "this is not AN4: it has no etc/an4_train.fileids" if corpus.exists() else "no such directory"
        )
        raise InputError(corpus, None, f"{problem}. {_FIX}")
    corpus = corpus.resolve()
    return Corpus(
        train=_read_part(corpus, "train"),
        tests={"test": _read_part(corpus, "test")},
        lexicon=corpus / "etc/an4.dic",
        lm=corpus / "etc/an4.lm",
    )


def _read_part(corpus: Path, part: str) -> list[Utterance]:
    listing = corpus / f"etc/an4_{part}.fileids"
    recordings = {}
    for number, line in read_lines(listing):
        audio = corpus / f"wav/{line}.wav"
        if not audio.is_file():
            raise InputError(listing, number, f"there is no file {audio}. {_FIX}")
        recordings[audio.stem] = str(audio)

    transcription = corpus / f"etc/an4_{part}.transcription"
    utterances = []
    for number, line in read_lines(transcription):
        match = _TRANSCRIPT.fullmatch(line)
        if match is None:
            raise InputError(transcription, number, f"expected `WORDS (RECORDING)`. {_FIX}")
        if match["name"] not in recordings:
            raise InputError(
                transcription, number, f"{match['name']} is repeated, or is not in {listing.name}. {_FIX}"
            )
        words = tuple(word for word in match["words"].split() if word not in ("<s>", "</s>"))
        # Kaldi wants an id to start with its speaker.
        key = "-".join(match.group("speaker", "prompt", "microphone"))
        utterances.append(Utterance(key, match["speaker"], words, recordings.pop(match["name"])))
    if recordings:
        raise InputError(transcription, None, f"{min(recordings)} has no transcript. {_FIX}")
    return sorted(utterances, key=lambda utterance: utterance.id)
