"""The real evaluator and budget through made-up trainings, with a worker that only counts its seconds."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from orchestrator.base.records import append_record, read_records, write_records
from orchestrator.evaluation.background import BackgroundEvaluator
from orchestrator.experiment.history import History, with_wer
from orchestrator.experiment.paths import Experiment
from orchestrator.options import Options
from orchestrator.train.schedule import make_schedule

START_SECONDS = 2.5


class Training:
    def __init__(self, root, monkeypatch, slot_seconds, iterations=120, slots=2, **options):
        self.experiment, self.used, self.starts = Experiment(root), 0.0, 0
        self.experiment.logs.mkdir()
        self._options = Options(num_jobs_initial=slots, num_jobs_final=slots, num_epochs=1, **options)
        self._schedule = make_schedule(self._options, iterations * slots, ())
        seconds = {"compute": slot_seconds / iterations / slots, "core_wait": 99.0}
        self._slots = [{"jobs": 1, "seconds": seconds}] * slots
        training, chance = self, random.Random(0)

        class Worker:
            """A measurement costs what its sample was sized to, give or take a third."""

            def __init__(self, *_):
                self._seconds = 0.0
                self._use(START_SECONDS)
                training.starts += 1

            def _use(self, seconds):
                self._seconds += seconds
                training.used += seconds

            def begin(self, payload, log):
                granted = {kind: max(1, round(1000 * seconds)) for kind, seconds in payload["grant"].items()}
                sample = {"of": 10**9, **granted, **payload["sample"]}
                costs = {kind: sample[kind] / 1000 * chance.uniform(0.7, 1.3) for kind in payload["grant"]}
                wer = 10 if "wer" in costs else None
                self._found = {
                    "objective": -1,
                    "wer": wer,
                    "errors": wer,
                    "sample": sample,
                    "cpu_seconds": costs,
                }
                self._use(sum(costs.values()))

            def result(self):
                return self._found

            def cpu_seconds(self):
                return self._seconds

            def close(self):
                pass

        class Slots(Worker):
            def __init__(self):
                self._seconds = 0.0

            def run(self, jobs):
                before = self._seconds
                self.begin(jobs[0].payload, None)
                training.used += (slots - 1) * (self._seconds - before)
                yield SimpleNamespace(result=self._found)

        self._pool = Slots()
        monkeypatch.setattr("orchestrator.evaluation.background.SpareWorker", Worker)

    def run(self, blocks=1, first=0):
        count, plan = len(self._schedule), SimpleNamespace(schedule=self._schedule, late=(), spared=set())
        for block in range(1, blocks + 1):
            end = count * block // blocks
            with BackgroundEvaluator(self.experiment, self._options, plan, self._pool, [], "") as evaluator:
                evaluator.resume(first, end)
                path = self.experiment.iterations
                write_records(path, [each for each in read_records(path) if each["iteration"] < first])
                for iteration in range(first, end):
                    evaluator.offer(iteration + 1)
                    append_record(path, {"iteration": iteration, "slots": self._slots})
            first = end
        return History(self.experiment).comparable()

    def ledger(self):
        total = Counter()
        for entry in read_records(self.experiment.evaluator_ledger):
            total.update(entry["cpu_seconds"])
        return total


@pytest.mark.parametrize(
    ("slot_seconds", "iterations", "slots", "blocks"),
    [(3600, 120, 2, 1), (3600, 120, 2, 4), (1200, 100, 1, 2), (200_000, 500, 8, 20)],
)
def test_a_run_gets_a_curve_for_about_two_percent(
    tmp_path, monkeypatch, slot_seconds, iterations, slots, blocks
):
    training = Training(tmp_path, monkeypatch, slot_seconds, iterations, slots)
    records = training.run(blocks)
    assert 0.016 < training.used / slot_seconds < 0.023
    assert training.ledger().total() == pytest.approx(training.used, rel=0.001)
    assert len(records) >= 15 and all(each["iteration"] % 5 == 0 for each in records)
    wers = [each["iteration"] for each in with_wer(records)]
    assert len(wers) >= 4 and wers[0] < 0.3 * iterations and wers[-1] > 0.7 * iterations


@pytest.mark.parametrize(("slot_seconds", "blocks"), [(25, 1), (25, 2), (150, 1), (600, 6)])
def test_blocks_too_short_to_pay_for_a_process_use_their_slots(tmp_path, monkeypatch, slot_seconds, blocks):
    training = Training(tmp_path, monkeypatch, slot_seconds, iterations=30)
    assert len(with_wer(training.run(blocks))) >= 4
    assert training.starts == 0 and training.used < 0.025 * slot_seconds


def test_early_stopping_gets_its_wers_during_even_a_short_run(tmp_path, monkeypatch):
    training = Training(tmp_path, monkeypatch, 40, iterations=60, early_stopping=20)
    assert len(with_wer(training.run())) >= 2
    assert training.starts == 1 and training.used - START_SECONDS < 0.01 * 40


def test_what_was_spent_on_checkpoints_that_are_trained_again_is_forgotten(tmp_path, monkeypatch):
    training = Training(tmp_path, monkeypatch, 3600)
    training.run()
    records = training.run(first=60)
    assert sum(each["iteration"] > 60 for each in records) >= 8
    assert training.ledger().total() < 0.023 * 3600 < training.used


def test_early_stopping_gets_a_wer_about_once_in_its_patience(tmp_path, monkeypatch):
    assert len(with_wer(Training(tmp_path, monkeypatch, 3600, early_stopping=10).run())) >= 10
