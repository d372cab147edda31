"""Why a step is redone, in terms of what the user did."""

from collections.abc import Mapping, Sequence
from functools import cache

from orchestrator.base.wording import counted
from orchestrator.corpus.table import read_table
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError
from orchestrator.experiment.last_run import stored_plan
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import Facts
from orchestrator.options import Options, show
from orchestrator.stages import facts
from orchestrator.stages.facts import describe_change

_SPELLING = ("lexicon", "alphabet", "units", "vocab_size", "stress_marks", "unknown_words", "case_sensitive")
_TEXT = ("text_case", "punctuation")
# The options that choose where a fact comes from.
_SOURCES = {
    **{facts.audio(name): ("recipe", "corpus", name) for name in (TRAIN, DEV)},
    **{facts.transcripts(name): (name, *_TEXT) for name in (TRAIN, DEV)},
    **{facts.pronunciations(name): (*_SPELLING, "train_pronunciations") for name in (TRAIN, DEV)},
    **dict.fromkeys((facts.LEXICON, facts.ALPHABET), _SPELLING),
    facts.given(TRAIN): ("online_ivector_dir",),
    facts.LM: ("lm", "lm_text", "lm_order", "lm_size"),
    facts.ALIGNMENTS: ("ali", "lang"),
    facts.KALDI_GRAPH: ("graph",),
    facts.INIT_MODEL: ("init_model",),
}


class Causes:
    def __init__(
        self, experiment: Experiment, options: Options, sets: Mapping[str, Sequence[Utterance]]
    ) -> None:
        self._experiment, self._sets, self._now = experiment, sets, options.model_dump(mode="json")
        plan = stored_plan(experiment)
        self._last = self._now | plan.get("options", {})
        self._of_set = cache(self._compare_set)

    def of(self, changed: Sequence[str], before: Facts, now: Facts) -> str:
        """An option comes before the lists, and they before all that follows from them."""
        names = [name for fact in changed for name in _SOURCES.get(fact, ())]
        if facts.transcripts(TRAIN) in changed and not (self._last[DEV] and self._now[DEV]):
            # The dev set is held out of the training data, or was.
            names = [DEV, "dev_fraction", *names]
        for name in names:
            if (was := self._last.get(name)) != (value := self._now.get(name)):
                if value in (None, []):
                    return f"{name}={show(was)} was left out"
                if was in (None, []):
                    return f"{name}={show(value)} was added"
                return f"{name} was {show(was)}, and is now {show(value)}"
        for name in self._sets:
            if {facts.audio(name), facts.transcripts(name)} & {*changed} and (cause := self._of_set(name)):
                return cause
        if changed[0] == facts.INIT_MODEL:
            return f"init_model={self._now['init_model']} is no longer the model that training started from"
        return describe_change(changed[0], before, now)

    def _compare_set(self, name: str) -> str | None:
        """With the data directory of the last run."""
        folder, members = self._experiment.data(name), self._sets[name]
        try:
            text, speakers = (read_table(folder / table, str) for table in ("text", "utt2spk"))
        except (KorchError, OSError):
            return None
        ids = {each.id for each in members}
        moves = {"gained": ids - text.keys(), "lost": text.keys() - ids}
        if told := [
            f"{verb} {counted(len(own), 'utterance')}, such as {min(own)}"
            for verb, own in moves.items()
            if own
        ]:
            return f"the {name} set {', and '.join(told)}"
        for each in members:
            if text[each.id].split() != " ".join(each.words).split():
                return f"{facts.transcripts(name)} changed, such as that of {each.id}"
            if speakers.get(each.id) != each.speaker:
                return f"the {name} set's speakers changed, such as that of {each.id}"
        return None
