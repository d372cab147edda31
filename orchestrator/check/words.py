"""Whether the transcripts fit the alphabet or lexicon, and the language model."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, filterfalse

from orchestrator.check.lookalikes import describe_character, lookalike
from orchestrator.check.places import place_of
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.text import characters_of, is_marker, split_unspaced
from orchestrator.corpus.utterance import Utterance
from orchestrator.decode.graph import shared_words
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.options import Options
from orchestrator.recipe.resolve import Inputs
from orchestrator.scoring.alignment import MAX_WORDS
from orchestrator.units.alphabet import CharacterOptions, alphabet_of
from orchestrator.units.guesses import Words
from orchestrator.units.lexicon import Lexicon, as_listed

# Each unknown word costs at least one error, so the WER cannot be lower than their share.
_HIGH_OOV_RATE = 0.05
_HIGH_CASE_RATE = 0.01
_WORDS_SHOWN = 5
# Past this share of the running words, the lexicon is for other words, and guesses would hide that.
_MOST_LACKING = 0.5


def fate_in(name: str) -> str:
    return "It is left out of training." if name == TRAIN else "It is still decoded and scored."


def check_transcripts(utterances: Sequence[Utterance], problems: Problems) -> None:
    for each in utterances:
        if not each.words:
            problem = f"{each.id} has an empty transcript, so it counts as silence. Write its words, if any."
            problems.warn("empty-transcript", *place_of(each), problem)
        elif len(each.words) > MAX_WORDS:
            problem = f"{each.id} has {len(each.words):,} words, and the limit is {MAX_WORDS:,}"
            problems.error("too-long", *place_of(each), f"{problem}. Cut it into segments.")


def check_spelling(
    name: str, utterances: Sequence[Utterance], vocabulary: set[str], lexicon: Lexicon, problems: Problems
) -> set[str]:
    """The ids of the utterances that have a word with no units."""
    unknown = vocabulary - lexicon.pronunciations.keys()
    if not unknown:
        return set()
    alphabet = set(lexicon.alphabet)
    by_case = {word.casefold(): word for word in lexicon.pronunciations}

    @cache
    def outside(character: str) -> str:
        if is_marker(character):
            return f"the marker {character}"
        twin = lookalike(character, alphabet)
        return describe_character(character) + (
            f", which looks like {describe_character(twin)}" if twin else ""
        )

    def cause(words: list[str]) -> str:
        if alphabet:
            strangers = [
                each for each in dict.fromkeys(chain(*map(characters_of, words))) if each not in alphabet
            ]
            return "the alphabet lacks " + "; ".join(map(outside, strangers[:_WORDS_SHOWN]))
        twin = by_case.get(words[0].casefold())
        shown = ", ".join(repr(word[:60]) for word in words[:_WORDS_SHOWN])
        return f"the lexicon lacks {shown}" + (f", but has {twin!r}: set text_case" if twin else "")

    faulty = [each for each in utterances if not unknown.isdisjoint(each.words)]
    kind = "unknown-character" if alphabet else "unknown-word"
    # Words that a lexicon lacks are common in a test set, where their rate tells more.
    for each in faulty if alphabet or name == TRAIN else ():
        words = [word for word in dict.fromkeys(each.words) if word in unknown]
        problems.warn(kind, *place_of(each), f"{each.id}: {cause(words)}. {fate_in(name)}")
    return {each.id for each in faulty}


def check_gaps(inputs: Inputs, words: Words, problems: Problems) -> None:
    """Each training word that the lexicon lacks, where it first stands."""
    assert inputs.spelling and inputs.spelling.path
    train = inputs.sets[TRAIN]
    lacking = inputs.vocabularies[TRAIN] - words.lexicon.pronunciations.keys()
    if not lacking:
        return
    counts = Counter(chain.from_iterable(each.words for each in train))
    spoken = Counter({word: count for word, count in counts.items() if not is_marker(word)})
    unknown = Counter({word: count for word, count in spoken.items() if word in lacking})
    if unknown.total() > _MOST_LACKING * spoken.total():
        shown = ", ".join(repr(word[:60]) for word, _ in unknown.most_common(_WORDS_SHOWN))
        advice = "punctuation=remove may make them match"
        if inputs.spelling.unspaced:
            advice = "they have no spaces, so it needs single characters. Or part them into its words"
        problem = (
            f"it lacks {unknown.total() / spoken.total():.0%} of the {spoken.total():,} training words, "
            f"such as {shown}. Give a lexicon for these transcripts; {advice}."
        )
        problems.error("wrong-lexicon", inputs.spelling.path, None, problem)
        return
    for word, first in _first_uses(train, lacking):
        problem = f"{first.id}: the lexicon lacks {word[:60]!r}"
        if not words.guesser.can_guess(word):
            fate = f"It cannot be guessed, so it is trained as the noise {' '.join(words.gaps.noise)}."
            problems.warn("noise-word", *place_of(first), f"{problem}. {fate}")
        else:
            problems.warn("unknown-word", *place_of(first), f"{problem}. Its pronunciation is guessed.")


def check_case(inputs: Inputs, words: Words, problems: Problems) -> None:
    """Where transcripts in one case cannot tell apart what the lexicon or the language model does."""
    spelling, trained = inputs.spelling, inputs.vocabularies[TRAIN]
    if not (spelling and spelling.case):
        return
    doubts = {}
    for word in trained if spelling.case != "keep" else ():
        if len(forms := words.of_model.get(word, [])) > 1:
            doubts[word] = [f"The language model has {_listed(forms)}, and only {forms[0]!r} is used."]
    if spelling.path:
        listed = as_listed(spelling)
        for word, forms in listed.twins(trained, spelling.turkic).items():
            differ = len({frozenset(listed.pronunciations[form]) for form in forms}) > 1
            if differ and (word not in forms or spelling.case != "keep"):
                used = f"only {word!r} is used" if word in forms else "all their pronunciations are used"
                doubts.setdefault(word, []).append(f"The lexicon has {_listed(forms)}, and {used}.")
    for word, first in _first_uses(inputs.sets[TRAIN], set(doubts)):
        problems.warn(
            "ambiguous-case", *place_of(first), f"{first.id} has {word!r}. {' '.join(doubts[word])}"
        )


def _listed(forms: list[str]) -> str:
    return " and ".join(map(repr, forms))


def _first_uses(utterances: Sequence[Utterance], words: set[str]) -> Iterator[tuple[str, Utterance]]:
    left = set(words)
    for each in utterances if left else ():
        for word in sorted(left.intersection(each.words)):
            left.remove(word)
            yield word, each


def check_language_model(options: Options, inputs: Inputs, words: Words, problems: Problems) -> None:
    """Also says what stands in the way of a model that is estimated."""
    assert inputs.spelling
    spelling, train = inputs.spelling, inputs.sets[TRAIN]
    if not spelling.path and not CharacterOptions.of(options).alphabet and train:
        _check_derived_alphabet(options, inputs, problems)
    if words.of_text:
        _check_lm_text(options, words, problems)
    lm = None if options.lm_texts else inputs.lm
    is_unreadable = (lm or options.lm_texts) and not words.of_model
    has_nothing_to_cover = not lm and len(inputs.sets) == 1
    if is_unreadable or has_nothing_to_cover or (options.search == "greedy" and not spelling.path):
        return
    source = (
        "the language model" if words.of_model else "the lexicon" if spelling.path else "the training text"
    )
    known = set(words.of_model) if lm else inputs.vocabularies[TRAIN].union(words.of_model)
    if inputs.carried:
        known = known.union(spelling.recased(inputs.carried.words(), known))
    lexicon = words.gaps.roughly_filled(words.lexicon, known) if spelling.path else spelling.lexicon(known)
    if lm:
        with problems.noting():
            shared_words(lexicon, lm, known)
    if spelling.path:
        pronounced = lexicon.pronunciations.keys()
        source += " or the lexicon" if words.of_model else ""
        known = known & pronounced if lm else set(pronounced)
    if spelling.unspaced:
        # A model's words may have several characters, and an estimated model has the whole alphabet.
        known = set(split_unspaced(" ".join(known if lm else lexicon.pronunciations)))
    by_case = {word.casefold(): word for word in sorted(known)}
    # A derived alphabet follows the transcripts' case, and a given one does not.
    recase = "Set text_case."
    if CharacterOptions.of(options).alphabet and len(lexicon.pronunciations) < len(known) / 2:
        recase = "Write the language model in the alphabet's case."
    for name, utterances in inputs.sets.items():
        if utterances and (name != TRAIN or (lm and DEV not in inputs.sets)):
            _check_coverage(name, utterances, known, by_case, source, recase, problems)


def _check_lm_text(options: Options, words: Words, problems: Problems) -> None:
    usable = words.lexicon.pronunciations.keys() | words.gaps.guessed
    lost = Counter({word: count for word, count in words.of_text.items() if word not in usable})
    if (share := lost.total() / sum(words.of_text.values())) > _HIGH_OOV_RATE:
        shown = ", ".join(repr(word[:60]) for word, _ in lost.most_common(_WORDS_SHOWN))
        problem = (
            f"{share:.1%} of the words of lm_text are left out, as they are too rare or "
            f"{words.lexicon.lacks} them, such as {shown}. Write the text like the transcripts, with no ids."
        )
        report = problems.error if share == 1 else problems.warn
        report("unusable-text", options.lm_texts[0], None, problem)


def _check_coverage(
    name: str,
    utterances: Sequence[Utterance],
    known: set[str],
    by_case: dict[str, str],
    source: str,
    recase: str,
    problems: Problems,
) -> None:
    counts = Counter(chain.from_iterable(each.words for each in utterances))
    unknown = Counter({word: count for word, count in counts.items() if word not in known})
    recased = Counter({word: count for word, count in unknown.items() if word.casefold() in by_case})

    def report(kind: str, words: Counter[str], problem: str) -> None:
        commonest = words.most_common(1)[0][0]
        first = next(each for each in utterances if commonest in each.words)
        share = f"{words.total() / counts.total():.1%} of the {name} set's {counts.total():,} words"
        problems.warn(kind, *place_of(first), f"{share} {problem}")

    if recased.total() > _HIGH_CASE_RATE * counts.total():
        word = recased.most_common(1)[0][0]
        pair = f"{word!r} for {by_case[word.casefold()]!r}"
        report("case-mismatch", recased, f"are in another case than in {source}, such as {pair}. {recase}")
        unknown -= recased
    if unknown.total() > _HIGH_OOV_RATE * counts.total():
        shown = ", ".join(repr(word[:60]) for word, _ in unknown.most_common(_WORDS_SHOWN))
        problem = f"are not in {source}, so many or all will be missed, such as {shown}"
        fix = "Give an lm or lm_text with more words, and add them to the lexicon if there is one."
        report("high-oov-rate", unknown, f"{problem}. {fix}")


def _check_derived_alphabet(options: Options, inputs: Inputs, problems: Problems) -> None:
    """Written text makes units of what cannot be heard."""
    train = inputs.sets[TRAIN]
    letters = set(filterfalse(is_marker, alphabet_of(inputs.vocabularies[TRAIN])))
    # Control and private characters, and the mark that a wrong decoding leaves, unless that is reported.
    undecoded = "" if any(problem.kind == "encoding" for problem in problems.errors) else "\ufffd"
    if odd := {each for each in letters if unicodedata.category(each) in ("Cc", "Co") or each == undecoded}:
        for utterance in train:
            if held := odd.intersection("".join(utterance.words)):
                problem = (
                    f"{utterance.id} has {describe_character(min(held))}, which becomes a unit. Remove it."
                )
                problems.warn("odd-character", *place_of(utterance), problem)
    if any(map(str.isalpha, letters)) and (digits := set(filter(str.isdecimal, letters))):
        first = next(
            each for each in train if any(map(digits.intersection, filterfalse(is_marker, each.words)))
        )
        problem = f"{first.id} has digits, which become units. Unless that is meant, spell the numbers out."
        problems.warn("digits", *place_of(first), problem)
    advice = []
    if options.text_case == "keep" and any(each.isupper() and each.lower() in letters for each in letters):
        advice.append(("capitals beside small letters", "text_case=lower"))
    marks = sorted(each for each in letters - set("'-") if unicodedata.category(each).startswith("P"))
    if options.punctuation == "keep" and marks:
        advice.append((f"punctuation ({' '.join(marks)})", "punctuation=remove"))
    if advice:
        found, fixes = zip(*advice, strict=True)
        problem = f"the units include {' and '.join(found)}. Unless that is meant, add"
        problems.warn("written-text", place_of(train[0])[0], None, f"{problem} {' '.join(fixes)}.")
