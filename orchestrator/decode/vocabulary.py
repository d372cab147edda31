"""From the user's lexicon or alphabet, and language model or text, to what the search reads."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.corpus.arpa import SENTENCE_END, SENTENCE_START
from orchestrator.decode.graph import build_graph
from orchestrator.decode.greedy import write_spellings
from orchestrator.decode.kept_words import KeptWords
from orchestrator.decode.ngram import estimate_arpa
from orchestrator.decode.symbols import ESTIMATED_LM_FILE
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.units import Spelling


def prepare_search(
    options: Options,
    spelling: Spelling,
    lm: Path | None,
    text: Collection[Sequence[str]],
    directory: Path,
    first: KeptWords | None = None,
) -> list[Path]:
    """`text` is the training transcripts, from which a model is estimated if there is no `lm`.

    That is joined with the language model of the `first` model, if one is fine-tuned.
    """
    counts = Counter(word for words in text for word in words)
    of_model = spelling.recased(first.words(), counts) if first else spelling.words_of(lm, counts)
    lexicon = spelling.lexicon([*counts, *of_model])
    written = list(KeptWords(directory).write(lexicon, lm))
    if options.search == "greedy":
        return written + write_spellings(lexicon, directory, counts)
    topology = OBJECTIVES[options.objective].topology(lexicon, text, options)
    if lm:
        return written + build_graph(
            lexicon, lm, directory, counts, topology, {word: forms[0] for word, forms in of_model.items()}
        )
    known = {forms[0]: word for word, forms in of_model.items() if word in lexicon.pronunciations}
    known |= {SENTENCE_START: SENTENCE_START, SENTENCE_END: SENTENCE_END}
    theirs = (
        each._replace(words=[known[word] for word in each.words])
        for each in (first.ngrams() if first else ())
        if all(word in known for word in each.words)
    )
    lm = estimate_arpa(
        text, lexicon.pronunciations, options.estimated_order, directory / ESTIMATED_LM_FILE, theirs
    )
    return [*written, lm, *build_graph(lexicon, lm, directory, counts, topology)]
