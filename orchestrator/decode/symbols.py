"""The files of a graph directory, and what the labels in them mean.

Input label 0 is epsilon, and label k reads column k - 1 of the network. A second run of labels reads
the same columns, on the arcs that begin a word, which tells the words' times.

Output labels are words. If the vocabulary is open, pieces follow them: each unit as it begins a new word,
each as it goes on with one, and an empty piece on the arcs between those that read no unit.
"""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.base.files import write_text
from orchestrator.errors import DamagedFileError

GRAPH_FILE = "TLG.fst"
WORDS_FILE = "words.txt"
TOKENS_FILE = "tokens.txt"
ESTIMATED_LM_FILE = "lm.arpa"
PIECES_FILE = "pieces.txt"
RESCORING_FILE = "rescoring.safetensors"
FAVOURED_FILE = "favoured.json"
SPELLINGS_FILE = "spellings.json"

EPSILON = 0


def word_start_label(label: int, columns: int) -> int:
    return label + columns


def pdf_symbol(phone: str, pdf: int) -> str:
    return f"{phone}/{pdf}"


def phone_of(symbol: str) -> str:
    """Of a chain model's pdf. CTC's symbols are their own phones."""
    return symbol.rpartition("/")[0] or symbol


def token_symbols(column_names: Sequence[str]) -> list[str]:
    return [*column_names, *(f"{name}<start>" for name in column_names)]


def write_symbols(path: Path, symbols: Sequence[str]) -> None:
    """A Kaldi symbol table in which `symbols` have the labels from 1."""
    write_text(path, "".join(f"{symbol} {label}\n" for label, symbol in enumerate(["<eps>", *symbols])))


def read_symbols(path: Path) -> list[str]:
    """The symbol of each label, from 0."""
    rows = [line.split() for line in path.read_text("utf-8", errors="replace").splitlines()]
    if not rows or any(row[1:] != [str(label)] for label, row in enumerate(rows)):
        raise DamagedFileError(path, "it is not a table of symbols numbered from 0")
    return [row[0] for row in rows]
