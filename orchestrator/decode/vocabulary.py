"""From the user's lexicon or alphabet, and language model or text, to what the search reads."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.decode.graph import build_graph
from orchestrator.decode.greedy import write_spellings
from orchestrator.decode.ngram import estimate_arpa
from orchestrator.decode.symbols import ESTIMATED_LM_FILE
from orchestrator.objectives.lfmmi import ChainOptions
from orchestrator.objectives.lfmmi.tree import Tree
from orchestrator.options import Options
from orchestrator.units.alphabet import Spelling


def prepare_search(
    options: Options, spelling: Spelling, lm: Path | None, text: Collection[Sequence[str]], directory: Path
) -> list[Path]:
    """`text` is the training transcripts, from which a model is estimated if there is no `lm`."""
    counts = Counter(word for words in text for word in words)
    of_model = spelling.words_of(lm, counts)
    lexicon = spelling.lexicon([*counts, *of_model])
    if options.search == "greedy":
        return write_spellings(lexicon, directory, counts)
    tree = Tree.estimate(lexicon, text, ChainOptions.of(options)) if options.objective == "lfmmi" else None
    if lm:
        return build_graph(
            lexicon, lm, directory, counts, tree, {word: forms[0] for word, forms in of_model.items()}
        )
    lm = estimate_arpa(text, lexicon.pronunciations, options.estimated_order, directory / ESTIMATED_LM_FILE)
    return [lm, *build_graph(lexicon, lm, directory, counts, tree)]
