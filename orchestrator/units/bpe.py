"""Subwords as the units: the characters, and the pieces that byte-pair encoding makes of the training text.

A word is cut by the list of units alone. So a model that names its units says all about them, and only
learning them needs sentencepiece.
"""

import io
import math
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby

from orchestrator.corpus.text import characters_of, recase
from orchestrator.corpus.utterance import Corpus
from orchestrator.errors import KorchError
from orchestrator.options import Options, Section, option
from orchestrator.units import WORD_END, Spelling, TrainingText
from orchestrator.units.alphabet import MAX_CHARACTERS, Characters, spell
from orchestrator.units.lexicon import Lexicon

# A small corpus cannot teach many pieces, so their number goes by the root of its words.
# An experiment does not store this, so a change would outdate its model.
_PIECES_PER_ROOT, _FEWEST_PIECES = 0.15, 20
_LONGEST_PIECE = 16
# sentencepiece skips a line of over 4,192 bytes.
_LONGEST_RUN = 1000
# sentencepiece sees each character as one of private use, so that it takes none for a sign of its own.
_FIRST_CODE = 0xF0000


class BpeOptions(Section):
    vocab_size: int | None = option(
        None,
        "input",
        "The most subword units, characters included. Unset, it follows the training text.",
        ge=2,
        le=MAX_CHARACTERS,
    )


class Bpe(Characters):
    """A `Spelling` has the characters as its alphabet, and has learnt the longer pieces."""

    sections = *Characters.sections, BpeOptions

    def is_implied(self, options: Options, corpus: Corpus) -> bool:
        return BpeOptions.of(options).vocab_size is not None

    def has_made(self, units: Sequence[str]) -> bool:
        return WORD_END in units and any(map(_is_piece, units))

    def spelling(self, options: Options, text: TrainingText, base: Spelling) -> Spelling | None:
        if not (spelling := super().spelling(options, text, base)):
            return None
        if self.has_made(text.inherited):
            parts = (piece.partition(WORD_END) for piece in filter(_is_piece, text.inherited))
            pieces = {recase(letters, base.case or "keep", base.turkic) + end for letters, end, _ in parts}
            return replace(spelling, learnt=sorted(pieces))
        counts = Counter(chain.from_iterable(each.words for each in text.utterances))
        least = len(spelling.alphabet) + 1
        usual = least + max(_FEWEST_PIECES, math.ceil(_PIECES_PER_ROOT * counts.total() ** 0.5))
        size = BpeOptions.of(options).vocab_size or usual
        if size < least:
            raise KorchError(
                f"vocab_size={size} is too small, as the characters and the end of a word are {least:,} "
                "units already. Raise it, or set units=characters."
            )
        spelt = spell(counts, spelling.alphabet, spelling.unspaced).pronunciations
        words = {ways[0]: counts[word] for word, ways in spelt.items() if word in counts}
        pieces = _learn(words, size - least)
        # A piece that only leads to longer ones would never be trained, and yet spell unseen words.
        used = {unit for word in words for unit in _cut(word, pieces)}
        return replace(spelling, learnt=sorted(pieces & used))

    def lexicon(self, spelling: Spelling, words: Collection[str]) -> Lexicon:
        spelt, pieces = super().lexicon(spelling, words), set(spelling.learnt)
        cut = {word: [tuple(_cut(ways[0], pieces))] for word, ways in spelt.pronunciations.items()}
        return replace(spelt, pronunciations=cut, alphabet=(*spelt.alphabet, *spelling.learnt))


def _is_piece(unit: str) -> bool:
    return len(characters_of(unit)) > 1


def _cut(characters: Sequence[str], pieces: Container[str]) -> Iterator[str]:
    """The longest piece first."""
    start = 0
    while start < len(characters):
        ends = range(min(start + _LONGEST_PIECE, len(characters)), start + 1, -1)
        end = next((end for end in ends if "".join(characters[start:end]) in pieces), start + 1)
        yield "".join(characters[start:end])
        start = end


def _can_join(character: str) -> bool:
    """A marker stays a unit by itself, and no piece may look like one."""
    return character == WORD_END or (len(character) == 1 and character not in "<[!")


def _learn(words: Mapping[tuple[str, ...], int], most: int) -> set[str]:
    """From the characters of each word, and its count."""
    runs: Counter[tuple[str, ...]] = Counter()
    for word, count in words.items():
        for joins, characters in groupby(word, _can_join):
            if joins and len(run := tuple(characters)) > 1:
                runs[run[:_LONGEST_RUN]] += count
    if not (runs and most):
        return set()
    # Imported late, since no other units need it.
    import sentencepiece

    characters_by_code = dict(enumerate(sorted(set(chain.from_iterable(runs))), _FIRST_CODE))
    codes = {character: chr(code) for code, character in characters_by_code.items()}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{''.join(map(codes.__getitem__, run))}\t{runs[run]}" for run in sorted(runs)),
        input_format="tsv",
        model_writer=(stream := io.BytesIO()),
        model_type="bpe",
        # Its unknown piece takes a place too.
        vocab_size=len(codes) + most + 1,
        hard_vocab_limit=False,
        bos_id=-1,
        eos_id=-1,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        split_by_unicode_script=False,
        max_sentencepiece_length=_LONGEST_PIECE,
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=stream.getvalue())
    learnt = map(model.id_to_piece, range(1, len(model)))
    return {piece.translate(characters_by_code) for piece in learnt if len(piece) > 1}
