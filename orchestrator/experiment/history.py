"""`evaluations.jsonl`, and what follows from it: the best checkpoint, and whether to stop early."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.base.records import append_record, drop_torn_line, read_records, write_records
from orchestrator.base.wording import counted
from orchestrator.experiment.paths import Experiment

if TYPE_CHECKING:
    from orchestrator.options import Options

Record = dict[str, Any]


class History:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._checkpoints = experiment, experiment.checkpoints
        self.records = list(read_records(experiment.evaluations))

    def add(self, record: Record) -> None:
        append_record(self._experiment.evaluations, record)
        self.records.append(record)
        self._link_best()

    def rewind(self, iteration: int) -> None:
        """Forget the checkpoints after `iteration`, which will be trained again."""
        kept = [each for each in self.records if each["iteration"] <= iteration]
        if len(kept) < len(self.records):
            write_records(self._experiment.evaluations, kept)
        drop_torn_line(self._experiment.evaluations)
        self.records = kept
        self._link_best()

    def comparable(self) -> list[Record]:
        """The measurements that were made with the same data, graph and weights as the latest."""
        measured = [each for each in self.records if "failure" not in each]
        return [each for each in measured if each["conditions"] == measured[-1]["conditions"]]

    def best_kept(self) -> Record | None:
        """After a rewind, the best up to there may have been cleaned up in favour of a later one."""
        records = ranked(self.comparable())
        return next((each for each in records if self._checkpoints.model(each["iteration"]).exists()), None)

    def stopped_at(self, options: "Options") -> int | None:
        """The checkpoint that early stopping settles on, once so many iterations have not bettered it."""
        if not options.early_stopping or (kept := self.best_kept()) is None:
            return None
        records = self.comparable()
        judged = with_wer(records) if options.decodes else records
        if not judged:
            return None
        waited = judged[-1]["iteration"] - ranked(judged)[0]["iteration"]
        sample = judged[-1].get("sample", {})
        if "wer" in sample and sample["wer"] < min(sample["of"], options.wer_utterances):
            # The few words that the budget allows can fail to show progress by chance.
            waited = min(waited, records[-1]["iteration"] - min(records, key=_loss)["iteration"])
        return kept["iteration"] if waited >= options.early_stopping else None

    def _link_best(self) -> None:
        link, best = self._experiment.best, self.best_kept()
        target = best and os.path.relpath(self._checkpoints.model(best["iteration"]), link.parent)
        if not (link.is_symlink() and os.readlink(link) == target):
            link.unlink(missing_ok=True)
            if target:
                link.symlink_to(target)


def with_wer(records: Sequence[Record]) -> list[Record]:
    scored = [each for each in records if each["wer"] is not None]
    return [each for each in scored if measure(each) == measure(scored[-1])]


def measure(record: Record) -> str:
    """What its "wer" is: "WER", or for text without spaces "CER"."""
    return str(record.get("measure", "WER"))


def basis(record: Record, figure: str) -> str:
    """What its "objective" or "wer" was measured on. Empty for the whole dev set and the run's own search."""
    sample, parts = record.get("sample", {}), []
    if figure in sample and sample[figure] < sample["of"]:
        parts.append(f"a sample of {counted(sample[figure], 'utterance')}")
    if figure == "wer" and "max_active" in sample:
        parts.append("a narrow search")
    return " and ".join(parts)


def describe(records: Sequence[Record]) -> str:
    """The latest figures."""
    if not records:
        return ""
    latest, scored = records[-1], with_wer(records)[-1:]
    objective = math.nan if latest["objective"] is None else latest["objective"]
    sampled = basis(latest, "objective") or any(basis(each, "wer") for each in scored)
    text = f"dev {'sample ' if sampled else ''}{objective:.4f}"
    if scored != [latest]:
        text += f" after {latest['iteration']}"
    return text + "".join(
        f", {measure(each)} {each['wer']:.2f}% after {each['iteration']}" for each in scored
    )


def ranked(records: Sequence[Record]) -> list[Record]:
    """The objective settles ties, as when no word is right yet, and is all there is until a WER comes."""
    return sorted(with_wer(records) or records, key=lambda each: (each["errors"] or 0, _loss(each)))


def _loss(record: Record) -> float:
    return math.inf if record["objective"] is None else -float(record["objective"])
