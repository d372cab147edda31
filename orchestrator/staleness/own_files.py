"""Which files of an experiment are korch's. A run stops before it would write over any other."""

import filecmp
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.base.files import read_record_or_empty, write_record
from orchestrator.base.records import read_records
from orchestrator.decode.symbols import ESTIMATED_LM_FILE
from orchestrator.errors import DamagedFileError, KorchError
from orchestrator.experiment.migrate import folders_of_sets
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import GRAPH, Stamps, read_facts
from orchestrator.stages.data import DATA
from orchestrator.stages.step import Step
from orchestrator.stages.train import COMBINE
from orchestrator.train.schedule import read_schedule

FORMAT_VERSION = 1

# A data directory is written with these or without, as its set needs.
_OPTIONAL_LISTS = ("wav.scp", "segments", "feats.scp")


class OwnFiles:
    """A stamp lists a step's files only once it is done. So a run first claims the places it will write."""

    def __init__(self, experiment: Experiment, steps: Sequence[Step], *, estimates_lm: bool) -> None:
        self._experiment, self._root, self._steps = experiment, experiment.root, steps
        self._stamps = Stamps(experiment), Stamps(experiment, retired=True)
        self._record = experiment.stamps / "places.json"
        self._places = {place: step.name for step in steps for place in step.places}
        if estimates_lm:
            self._places[experiment.graph / ESTIMATED_LM_FILE] = GRAPH
        self._claimed = self._read_claims()

    def check(self, pending: Collection[str], inputs: Iterable[Path]) -> None:
        """`inputs` are the files that the user has given the run."""
        outdated = {_entry(path) for step in pending for path in self._products(step)}
        for path in inputs:
            if _entry(path) in outdated or path.resolve() in outdated:
                raise KorchError(
                    f"{path} is a result of this experiment, which this run would replace. "
                    f"Copy it out of {self._root}, and give the copy."
                )
        for path in self._in_the_way(pending):
            raise KorchError(
                f"korch has no record of writing {path}, and this run would overwrite or remove it. "
                "Move it away, or give another exp=."
            )

    def claim(self) -> None:
        """The folders of a set that has been dropped stay korch's while they hold anything."""
        kept = [place for place in self._claimed if place.is_dir() and _holds_files(place)]
        places = sorted({os.path.relpath(place, self._root) for place in (*self._places, *kept)})
        write_record(self._record, FORMAT_VERSION, {"places": places})

    def _read_claims(self) -> set[Path]:
        if record := read_record_or_empty(self._record, FORMAT_VERSION):
            return {self._root / name for name in record["places"]}
        if self._is_new():
            return set()
        # Without the record, a step that has no stamp may have been stopped half-way.
        unstamped = {step.name for step in self._steps if not (step.set or self._products(step.name))}
        begun = {place for place, step in self._places.items() if step in unstamped}
        return begun | folders_of_sets(self._experiment)

    def _is_new(self) -> bool:
        return not (self._record.exists() or self._stamps[0].names() or read_facts(self._experiment))

    def _products(self, step: str) -> list[Path]:
        return [path for stamps in self._stamps for path in stamps.products(step)]

    def _in_the_way(self, pending: Collection[str]) -> Iterator[Path]:
        experiment = self._experiment
        if self._is_new():
            # A run that its check has stopped may have left a log.
            has_corpus = any(step.name == DATA for step in self._steps)
            yield from (path for path in experiment.occupied(has_corpus) if path.parent != experiment.logs)
        for place, step in self._places.items():
            is_new = step in pending and place not in self._claimed and _holds_files(place)
            if is_new and not any(path.is_relative_to(place) for path in self._products(step)):
                yield place
        if DATA in pending and (written := set(self._products(DATA))):
            folders = (place for place, step in self._places.items() if step == DATA)
            for folder in (each for each in folders if each / "text" in written):
                found = [*(folder / name for name in _OPTIONAL_LISTS), *folder.glob("split/**/*")]
                yield from (path for path in found if path.is_file() and path not in written)
        if COMBINE in pending:
            yield from self._foreign_models()

    def _foreign_models(self) -> Iterator[Path]:
        """Training would take them for its own, and clean them up."""
        experiment, checkpoints = self._experiment, self._experiment.checkpoints
        kept, last = checkpoints.kept(), 0
        with suppress(DamagedFileError):
            last = len(read_schedule(experiment.schedule))
        if kept and kept[-1] > last:
            # A schedule may be missing, or shorter than the one that made the models.
            last = max([last, *(record["iteration"] + 1 for record in read_records(experiment.jobs))])
            yield from (checkpoints.model(number) for number in kept if number > last)
        # Some ways of copying an experiment turn the link into its target.
        best = experiment.best
        is_file = best.is_file() and not best.is_symlink()
        if is_file and not any(
            filecmp.cmp(best, checkpoints.model(number), shallow=False) for number in kept
        ):
            yield best


def doubtful_checkpoints(experiment: Experiment) -> list[Path]:
    """Numbered models that are not those which the training's records tell of: the user's, or damaged."""
    checkpoints = experiment.checkpoints
    if not (kept := checkpoints.kept()):
        return []
    # Imported late, so that a run with nothing to do loads no safetensors.
    from orchestrator.base.tensors import stated_checksum
    from orchestrator.experiment import model_file

    parents: dict[int, set[str]] = {}
    for record in read_records(experiment.jobs):
        parents.setdefault(record["iteration"], set()).add(record["parent"])

    def is_ours(number: int) -> bool:
        try:
            checksum = stated_checksum(checkpoints.model(number), model_file.FORMAT_VERSION)
        except DamagedFileError:
            return False
        if number < kept[-1]:
            return checksum in parents.get(number, [checksum])
        # No job may have started from the newest, and a power loss may have taken the last records.
        return not parents or number - 1 in {-1, *parents, *kept}

    return [checkpoints.model(number) for number in kept if not is_ours(number)]


def _entry(path: Path) -> Path:
    """The one name of a file or link, whichever way leads to its folder."""
    return path.parent.resolve() / path.name


def _holds_files(place: Path) -> bool:
    return place.is_file() or any(files for _, _, files in os.walk(place))
