"""Matching the words of a lexicon or a language model to transcripts in another case."""

from collections.abc import Container, Iterable
from itertools import filterfalse

from orchestrator.corpus.text import Case, is_marker, recase

# A stray `McDONALD` does not make a text one of mixed case.
_SHARE_IN_ONE_CASE = 0.99


def case_of(vocabulary: Iterable[str]) -> Case:
    """`keep` stands for mixed case, and for a script that has none."""
    cased = [word for word in filterfalse(is_marker, vocabulary) if word.lower() != word.upper()]
    if sum(map(str.isupper, cased)) > _SHARE_IN_ONE_CASE * len(cased):
        return "upper"
    return "lower" if sum(map(str.islower, cased)) > _SHARE_IN_ONE_CASE * len(cased) else "keep"


def recased(
    words: Iterable[str], case: Case, turkic: bool, exempt: Container[str] = ()
) -> dict[str, list[str]]:
    """By their form in that case, the words. One that has the form already comes first."""
    forms: dict[str, list[str]] = {}
    for word in words:
        form = recase(word, case, turkic)
        if form == word or word in exempt or is_marker(word):
            forms.setdefault(word, []).insert(0, word)
        else:
            forms.setdefault(form, []).append(word)
    return forms
