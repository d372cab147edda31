"""`evaluations.jsonl`, and what follows from it: the best checkpoint, and whether to stop early."""

import math
import os
from collections.abc import Iterable
from typing import Any

from orchestrator.experiment import Experiment
from orchestrator.records import append_record, drop_torn_line, read_records, write_records
from orchestrator.train.shelf import Shelf

Record = dict[str, Any]


class History:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._shelf = experiment, Shelf(experiment.models)
        self.records = list(read_records(experiment.evaluations))

    def add(self, record: Record) -> None:
        append_record(self._experiment.evaluations, record)
        self.records.append(record)
        self._link_best()

    def rewind(self, iteration: int) -> None:
        """Forget the checkpoints after `iteration`, which will be trained again."""
        standing = [each for each in self.records if each["iteration"] <= iteration]
        if len(standing) < len(self.records):
            write_records(self._experiment.evaluations, standing)
        drop_torn_line(self._experiment.evaluations)
        self.records = standing
        self._link_best()

    def comparable(self) -> list[Record]:
        """The measurements that were made with the same data, graph and weights as the latest."""
        measured = [each for each in self.records if "failure" not in each]
        return [each for each in measured if each["conditions"] == measured[-1]["conditions"]]

    def best_kept(self) -> Record | None:
        """After a rewind, the best up to there may have been cleaned up in favour of a later one."""
        ranked = _ranked(self.comparable())
        return next((each for each in ranked if self._shelf.model(each["iteration"]).exists()), None)

    def stopped_at(self, patience: int) -> int | None:
        """The checkpoint that early stopping settles on, once `patience` iterations have not bettered it."""
        if not patience or (kept := self.best_kept()) is None:
            return None
        records = self.comparable()
        waited = records[-1]["iteration"] - _ranked(records)[0]["iteration"]
        return kept["iteration"] if waited >= patience else None

    def _link_best(self) -> None:
        link, best = self._experiment.best, self.best_kept()
        target = best and os.path.relpath(self._shelf.model(best["iteration"]), link.parent)
        if not (link.is_symlink() and os.readlink(link) == target):
            link.unlink(missing_ok=True)
            if target:
                link.symlink_to(target)


def describe(record: Record) -> str:
    objective = math.nan if record["objective"] is None else record["objective"]
    wer = "" if record["wer"] is None else f", WER {record['wer']:.2f}%"
    return f"dev {objective:.4f}{wer} after {record['iteration']}"


def _ranked(records: Iterable[Record]) -> list[Record]:
    """The objective settles ties, as when no word is right yet, and is all there is without a graph."""
    return sorted(
        records,
        key=lambda each: (each["errors"] or 0, math.inf if each["objective"] is None else -each["objective"]),
    )
