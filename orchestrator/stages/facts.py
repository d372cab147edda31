"""Facts: all that results depend on, by content. Their names read well in "redoing ...: NAME changed"."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from typing import Any

from orchestrator.corpus.data_dir import source_files
from orchestrator.corpus.sources import is_pipe
from orchestrator.corpus.utterance import Utterance
from orchestrator.experiment.digests import Digests, digest_lines
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.experiment.stamps import Facts
from orchestrator.features.config import FeatureConfig
from orchestrator.networks.user.source import is_user_module, source_digest
from orchestrator.options import Options, names_in, option_fields, show, unused_by
from orchestrator.recipe.resolve import Inputs
from orchestrator.registry import OBJECTIVES
from orchestrator.units.guesses import Words
from orchestrator.units.lexicon import Lexicon

FEATURE_CONFIG, LEXICON, LM = "the feature config", "the lexicon", "the language model"
ALPHABET = "the alphabet"
LM_WORDS = "the choice of the language model's words"
TOPOLOGY = "the chain topology"
SETS, PATHS = "the list of sets", "the audio's location"
ALIGNMENTS, KALDI_GRAPH, INIT_MODEL = "the alignments", "the decoding graph", "the model to start from"
OWN_EXAMPLES = "the egs or their den.fst"
MODEL_SOURCE = "the source of the model's module"
READY_MADE = "the sets that have ready-made features"
# These are only read by steps, and are not stored.
BORROWED, TREE = "the features and egs of egs_dir", "the files that go beside a model for Kaldi"

_OF_COMPUTED_FEATURES = (FEATURE_CONFIG, "feature_type", "speeds")

# What `Path` drops from a name. It keeps two slashes at the start.
_IDLE_SLASHES = re.compile(r"""(?<=[^\s'"])/(?:\.?/)+""")


def audio(name: str) -> str:
    return f"the {name} set's audio"


def archives(name: str) -> str:
    return f"the location of the {name} set's features"


def transcripts(name: str) -> str:
    return f"the {name} set's transcripts"


def pronunciations(name: str) -> str:
    return f"the pronunciations of the {name} set's words"


def given(name: str) -> str:
    return f"the {name} set's CMVN statistics or i-vectors"


def given_archives(name: str) -> str:
    return f"the location of the {name} set's i-vectors"


def is_setting(fact: str) -> bool:
    return fact in (FEATURE_CONFIG, MODEL_SOURCE) or fact in option_fields()


def gather_facts(
    options: Options,
    inputs: Inputs,
    lexicon: Lexicon | None,
    words: Words | None,
    config: FeatureConfig,
    digests: Digests,
) -> dict[str, Any]:
    utterances = [each for members in inputs.sets.values() for each in members]
    sources = _by_content(utterances, digests)
    facts = _settings(options)
    facts[FEATURE_CONFIG] = " ".join(f"--{name}={value}" for name, value in config.settings.items())
    if is_user_module(options.model):
        facts[MODEL_SOURCE] = source_digest(options.model)
    facts[SETS] = list(inputs.sets)
    facts[READY_MADE] = [name for name, own in inputs.sets.items() if all(each.features for each in own)]
    facts[PATHS] = digest_lines((each.audio, each.features) for each in utterances)
    for name, members in inputs.sets.items():
        facts[audio(name)] = digest_lines(_sound(each, sources) for each in members)
        facts[archives(name)] = digest_lines(each.features for each in members if each.features)
        facts[transcripts(name)] = digest_lines(" ".join((each.id, *each.words)) for each in members)
    if lexicon is None or words is None:
        return facts
    if lexicon.alphabet:
        facts[ALPHABET] = digest_lines(lexicon.units)
    else:
        facts[LEXICON] = digest_lines(sorted(lexicon.pronunciations.items()))
    if inputs.lm:
        facts[LM] = digests.of([inputs.lm])[inputs.lm]
    elif options.search != "greedy":
        facts[LM] = f"a {options.estimated_order}-gram of the training text"
        if first := inputs.carried and inputs.carried.lm:
            facts[LM] += f", joined with {digests.of([first])[first]}"
    if options.lm_texts:
        # The counts tell how the text was normalised, and the dev set chooses the weights.
        texts = sorted(map(digests.of(options.lm_texts).get, options.lm_texts), key=str)
        mixed = digest_lines([options.estimated_order, *texts, words.of_text, facts[transcripts(DEV)]])
        facts[LM] += f", mixed with {mixed}"
    if options.lm_size and LM in facts:
        facts[LM] += f", pruned to {options.lm_size}"
    guessed = set(words.gaps.guessed)
    if adapted := [
        (word, forms[0]) for word, forms in words.of_model.items() if word in guessed or word != forms[0]
    ]:
        facts[LM_WORDS] = digest_lines((*each, each[0] in guessed) for each in sorted(adapted))
    objective = OBJECTIVES[options.objective]
    for name in (TRAIN, DEV):
        # Words that only the decoder knows do not touch training, nor with CTC do further pronunciations.
        # A guess counts as one, whatever its phones, since the experiment keeps it.
        said = sorted(inputs.vocabularies[name])
        ways = (["guessed"] if word in guessed else lexicon.pronunciations.get(word, [None]) for word in said)
        spellings = zip(
            said, (each if objective.all_pronunciations else each[0] for each in ways), strict=True
        )
        facts[pronunciations(name)] = digest_lines([lexicon.units, *spellings])
    return facts


def differences(names: Iterable[str], before: Facts, now: Facts) -> list[str]:
    """An option that `before` is too old to know counts as having had its default.

    A fact about an input that a run does not have is absent.
    """
    before, names = _with_defaults(before), dict.fromkeys(names)
    unused = {*unused_by(now["objective"], now["model"])}
    if all(name in now.get(READY_MADE, ()) for name in now[SETS] if audio(name) in names):
        unused.update(_OF_COMPUTED_FEATURES)
    elif TRAIN in now.get(READY_MADE, ()):
        unused.add("speeds")
    return [name for name in names if name not in unused and before.get(name) != now.get(name)]


def describe_change(fact: str, before: Facts, now: Facts) -> str:
    if fact == MODEL_SOURCE:
        return f"{fact} changed"
    if not is_setting(fact):
        return f"{fact} changed" if fact in before else f"nothing has been made from {fact} yet"
    was = _with_defaults(before).get(fact)
    return f"{fact} was {show(was) or 'empty'}, and is now {show(now[fact]) or 'empty'}"


def _with_defaults(facts: Facts) -> Facts:
    return {**_default_settings(facts.get("objective", OBJECTIVES.default)), **facts}


@cache
def _default_settings(objective: str) -> Facts:
    return _settings(Options(objective=objective))


def _settings(options: Options) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude=set(names_in("input", "running")))


def _by_content(utterances: Iterable[Utterance], digests: Digests) -> dict[str, str]:
    """Each source of audio or features, with the digests of its files in place of their names."""
    files: dict[str, tuple[str, ...]] = {}
    for each in utterances:
        if (source := each.features or each.audio or "") not in files:
            is_plain = source[:1] == "/" and not (
                each.features or is_pipe(source) or source[-1].isdigit() or _IDLE_SLASHES.search(source)
            )
            files[source] = (source,) if is_plain else tuple(map(str, source_files(each)))
    contents = digests.of(chain.from_iterable(files.values()))

    def renamed(source: str) -> str:
        text = _IDLE_SLASHES.sub("/", source)
        for path in files[source]:
            text = text.replace(path, contents[path])
        # A path needs quotes in a pipe under one directory, and none under another.
        return text.replace("'", "")

    return {source: renamed(source) for source in files}


def _sound(utterance: Utterance, sources: Mapping[str, str]) -> str:
    source = sources[utterance.features or utterance.audio or ""]
    channel = "" if utterance.channel is None else f" channel {utterance.channel}"
    return f"{utterance.id} {utterance.speaker} {utterance.segment} {source}{channel}"
