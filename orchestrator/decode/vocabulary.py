"""From the user's lexicon or alphabet, and language model or text, to what the search reads."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

from orchestrator.corpus.arpa import ArpaReader
from orchestrator.decode.graph import build_graph
from orchestrator.decode.greedy import write_spellings
from orchestrator.decode.kept_words import KeptWords
from orchestrator.decode.ngram import DEFAULT_SIZE, estimate, estimate_arpa
from orchestrator.decode.ngram_model import NgramModel
from orchestrator.decode.open_vocabulary import share_of_new_words
from orchestrator.decode.symbols import ESTIMATED_LM_FILE
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.units import Spelling
from orchestrator.units.lm_words import read_lm_text, with_text


def prepare_search(
    options: Options,
    spelling: Spelling,
    lm: Path | None,
    text: Collection[Sequence[str]],
    directory: Path,
    first: KeptWords | None = None,
    dev: Iterable[Sequence[str]] = (),
) -> list[Path]:
    """`text` is the training transcripts, from which a model is estimated unless `lm` stands alone.

    That is mixed with `lm_text`, and with `lm` or the language model of the `first` model, to suit `dev`.
    """
    counts = Counter(word for words in text for word in words)
    of_model = spelling.recased(first.words(), counts) if first else spelling.words_of(lm, counts, whole=True)
    more = read_lm_text(options, spelling, counts)
    elsewhere = dict.fromkeys(with_text(of_model, more.counts() if more else {}))
    lexicon = spelling.lexicon([*counts, *elsewhere])
    written = list(KeptWords(directory).write(lexicon, None if more else lm))
    if options.search == "greedy":
        return written + write_spellings(lexicon, directory, counts)
    topology = OBJECTIVES[options.objective].topology(lexicon, text, options)
    build = partial(build_graph, word_counts=counts, topology=topology, most_ngrams=options.graph_size)
    if options.open_vocabulary and lexicon.alphabet and not lexicon.unspaced:
        build = partial(build, new_words=share_of_new_words(counts, elsewhere))
    if lm and not more:
        return written + build(
            lexicon, lm, directory, lm_forms={word: of_model[word][0] for word in of_model}
        )
    vocabulary, order, size = lexicon.pronunciations, options.estimated_order, options.lm_size or DEFAULT_SIZE
    others = [estimate(more, vocabulary, order).pruned(size)] if more else []
    del more
    if ngrams := first.ngrams() if first else lm and ArpaReader(lm).ngrams():
        known = {forms[0]: word for word, forms in of_model.items() if word in vocabulary}
        others.append(NgramModel.of(ngrams, known))
    lm = estimate_arpa(text, vocabulary, order, directory / ESTIMATED_LM_FILE, others, dev, size)
    return [*written, lm, *build(lexicon, lm, directory)]
