"""Strings of one to five digits in synthetic voices. `synthesise.py` made them, and they ship with korch."""

from pathlib import Path

from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.utterance import Corpus
from orchestrator.errors import KorchError


def prepare(corpus: Path | None) -> Corpus:
    if corpus is not None:
        raise KorchError(
            f"the digits recipe has its own data, so corpus={corpus} would not be used. "
            "Name the recipe for that corpus, such as recipe=an4, or give train= and test=."
        )
    data = Path(__file__).resolve().parent / "data"
    return Corpus(
        train=read_data_dir(data / "train"),
        tests={"test": read_data_dir(data / "test")},
        lexicon=data / "lexicon.txt",
        lm=data / "lm.arpa",
    )
