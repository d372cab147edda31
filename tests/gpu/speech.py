"""A part of Mini LibriSpeech, in the same layout."""

import shutil
from itertools import chain, zip_longest

CORPUS = "corpora/mini-librispeech"


def cut_corpus(source, target, budgets):
    """Copies up to so many bytes of audio from each set, and the pronunciations of the words in the first."""
    words = [_cut_set(source / name, target / name, budget) for name, budget in budgets.items()]
    with (source / "cmudict.dict").open(encoding="utf-8") as entries:
        kept = [entry for entry in entries if entry.split(" ")[0].split("(")[0].lower() in words[0]]
    (target / "cmudict.dict").write_text("".join(kept), encoding="utf-8")


def _cut_set(source, target, budget):
    """The chapters take turns, so that a small part still has many speakers."""
    chapters = [
        [(listing, line) for line in listing.read_text().splitlines(keepends=True)]
        for listing in sorted(source.glob("*/*/*.trans.txt"))
    ]
    words = set()
    for listing, line in filter(None, chain.from_iterable(zip_longest(*chapters))):
        (audio,) = listing.parent.glob(f"{line.split()[0]}.*")
        if (budget := budget - audio.stat().st_size) < 0:
            break
        folder = target / listing.parent.relative_to(source)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(audio, folder / audio.name)
        with (folder / listing.name).open("a") as stream:
            stream.write(line)
        words.update(line.lower().split()[1:])
    return words
