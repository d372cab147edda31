"""Mini LibriSpeech: 5.3 hours of English audiobooks to train on, and 2 hours to test on."""

from pathlib import Path

from orchestrator.corpus.download import PublishedFiles
from orchestrator.corpus.formats import read_set
from orchestrator.corpus.utterance import Corpus
from orchestrator.errors import InputError, KorchError

_OPENSLR = "https://www.openslr.org/resources"
# The lexicon and the language model are those of Kaldi's recipe.
DOWNLOAD = PublishedFiles(
    md5s={
        f"{_OPENSLR}/11/librispeech-lexicon.txt": "28f72663f6bfed7cd346283c064c315b",
        f"{_OPENSLR}/11/3-gram.pruned.3e-7.arpa.gz": "8f67ec741827742eee05799ab7605b50",
        f"{_OPENSLR}/31/dev-clean-2.tar.gz": "6d7ab67ac6a1d2c993d050e16d61080d",
        f"{_OPENSLR}/31/train-clean-5.tar.gz": "5df7d4e78065366204ca6845bb08f490",
    },
    folder="mini_librispeech",
)

_TRAIN, _DEV, _TEST = "train-clean-5", "dev-tune", "dev-clean-2"
_LEXICONS = "cmudict.dict", "librispeech-lexicon.txt"
_MODELS = "lm.arpa.gz", "3-gram.pruned.3e-7.arpa.gz"
_FIX = "Give the folder that holds both parts of www.openslr.org/31, or leave corpus= out to download them."


def prepare(corpus: Path | None) -> Corpus:
    if corpus is None:
        raise KorchError("the mini_librispeech recipe needs its corpus. Give corpus=DIR.")

    # The archives unpack into a folder of this name, which may be the one that is given.
    folders = corpus, corpus.parent if corpus.name == "LibriSpeech" else corpus / "LibriSpeech"

    def find(*names: str) -> Path | None:
        paths = (folder / name for name in names for folder in folders)
        return next(filter(Path.exists, paths), None)

    train, dev, test = map(find, (_TRAIN, _DEV, _TEST))
    if not (train and test):
        raise InputError(corpus, None, f"it has no {_TEST if train else _TRAIN}. {_FIX}")
    return Corpus(
        train=read_set([train]),
        dev=read_set([dev]) if dev else None,
        tests={_TEST: read_set([test])},
        lexicon=find(*_LEXICONS),
        lm=find(*_MODELS),
    )
