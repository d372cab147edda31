"""G: an ARPA model as a transducer over word labels."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import kaldifst

from orchestrator.base.console import warn
from orchestrator.corpus.arpa import SENTENCE_END, SENTENCE_START, ArpaReader
from orchestrator.errors import InputError

# kaldilm aborts its process on any fault, so it gets one of its own.
_CONVERT = """
import sys, kaldilm
arpa, symbols, fst = sys.argv[1:]
kaldilm.arpa2fst(arpa, fst, disambig_symbol="#0", read_symbol_table=symbols, max_arpa_warnings=-1)
"""


def grammar_fst(lm: Path, word_labels: Mapping[str, int], backoff_label: int) -> kaldifst.StdVectorFst:
    """N-grams with other words are left out. `backoff_label` must be above every word's label."""
    # kaldilm sees words as numbers, so that none can be mistaken for one of its own symbols.
    names = {word: str(label) for word, label in word_labels.items()}
    table = ["<eps>", *map(str, range(1, backoff_label)), "#0", SENTENCE_START, SENTENCE_END]
    with tempfile.TemporaryDirectory(prefix="korch-") as scratch:
        arpa, symbols, fst = (Path(scratch, name) for name in ("lm.arpa", "words.txt", "G.fst"))
        reader = ArpaReader(lm)
        _write_clean_arpa(reader, names | {SENTENCE_START: SENTENCE_START, SENTENCE_END: SENTENCE_END}, arpa)
        symbols.write_text("".join(f"{name} {label}\n" for label, name in enumerate(table)))
        child = subprocess.run(
            [sys.executable, "-P", "-c", _CONVERT, arpa, symbols, fst],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        grammar = None if child.returncode else kaldifst.StdVectorFst.read(str(fst))
    if grammar is None:
        last_words = "".join(child.stderr.strip().splitlines()[-1:])
        raise InputError(
            lm,
            None,
            f"kaldilm could not convert it (status {child.returncode}: {last_words}). "
            f"Check the free memory and the space in {tempfile.gettempdir()}, or prune the model.",
        )
    if orphans := child.stderr.count("no parent"):
        warn(f"{lm}: left out {orphans:,} of the n-grams, whose history is not itself an n-gram.")
    return grammar


def _write_clean_arpa(reader: ArpaReader, names: Mapping[str, str], destination: Path) -> None:
    orders = range(1, len(reader.counts) + 1)
    with destination.open("w") as stream:
        # kaldilm takes the counts as upper bounds, so they hold after n-grams are left out.
        stream.write("\\data\\\n")
        stream.writelines(f"ngram {order}={reader.counts[order - 1]}\n" for order in orders)
        for order in orders:
            stream.write(f"\n\\{order}-grams:\n")
            for words, probability, backoff in reader.section(order):
                try:
                    text = " ".join([names[word] for word in words])
                except KeyError:
                    continue
                ending = f"\t{backoff:.7f}\n" if order != orders[-1] else "\n"
                stream.write(f"{probability:.7f}\t{text}{ending}")
        stream.write("\n\\end\\\n")
