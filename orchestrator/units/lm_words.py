"""The words of `lm_text`, as the transcripts would write them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING

from orchestrator.corpus.text import TextForm
from orchestrator.options import Options
from orchestrator.units import Spelling

if TYPE_CHECKING:
    from orchestrator.corpus.lm_text import NumberedText

MOST_TEXT_WORDS = 200_000

# A stray `'EM` does not make transcripts punctuated.
_MOST_PUNCTUATED = 0.02


def read_lm_text(options: Options, spelling: Spelling, trained: Collection[str]) -> "NumberedText | None":
    """It also takes the transcripts' case, and loses its punctuation if they have none."""
    if not options.lm_texts:
        return None
    # Imported late, since it needs numpy.
    from orchestrator.corpus.lm_text import NumberedText

    case = spelling.case if spelling.case and spelling.case != "keep" else options.text_case
    form = TextForm(case, options.punctuation, spelling.turkic, spelling.unspaced)
    bare = replace(form, case="keep", punctuation="remove")
    if sum(bare.words(word) != [word] for word in trained) <= _MOST_PUNCTUATED * len(trained):
        form = replace(form, punctuation="remove")
    return NumberedText.read(options.lm_texts, lambda word: [word] if word in trained else form.words(word))


def with_text(of_model: dict[str, list[str]], counts: Mapping[str, int]) -> dict[str, list[str]]:
    """Adds the most frequent words of a text to `Spelling.words_of`. The two take turns in the ranking."""
    ranked = chain.from_iterable(zip_longest(islice(counts, MOST_TEXT_WORDS), of_model))
    return {word: of_model.get(word) or [word] for word in ranked if word} if counts else of_model
