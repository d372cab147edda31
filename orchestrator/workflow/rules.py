"""The rules of one experiment. `rules.smk` has its targets, and `steps.smk` its steps."""

import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from snakemake.io import ancient, report

from orchestrator.cluster.queue import Site
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.experiment.stamps import Stamps
from orchestrator.options import STAGES, Stage
from orchestrator.recipe.command_line import experiment_of, files_of_options, korch_options
from orchestrator.slots.cpus import usable_cores
from orchestrator.stages.data import DATA
from orchestrator.stages.run_plan import plan_steps
from orchestrator.stages.step import Outline, Step
from orchestrator.staleness.driver import Driver
from orchestrator.workflow.executor import ExecutorSettings

_MOST_WORKERS = 4096
_ANY = "ANYNAME"


class Rules:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self._workflow, self._config, self._module = workflow, dict(config), workflow.modifier
        self._name = self._module.modify_rulename
        self.steps: dict[str, Step] = {}
        """By the names of their rules."""
        self.suppliers: list[str] = []
        """Those of the experiment's inputs that other rules make."""

    def __contains__(self, rule: str) -> bool:
        return rule in self.steps or rule in map(self._name, ("all", "test_sets", *STAGES))

    def sketch(self, code: str) -> None:
        """`code` is that of the user's own rules."""
        workflow, typed = self._workflow, self._workflow.config_settings.config
        files = workflow.config_settings.configfiles if self._module.is_main_snakefile() else []
        given = korch_options(self._config, typed, code) | experiment_of(files, typed)
        gpus = workflow.global_resources.get("gpu").value
        self.driver = Driver(given, files_of_options(files, typed), gpus)
        self.root = str(self.driver.experiment.root)
        if "{" in self.root or "}" in self.root:
            raise KorchError(f"exp={self.root}: Snakemake reads braces as wildcards. Leave them out.")
        if self._module.path_modifier.replace_prefix(self.root) != self.root:
            raise KorchError("a module's prefix does not move korch's files. Leave it out, and give exp.")
        if not workflow.is_main_process:
            self.driver.join()
        self._define()

    def find_suppliers(self) -> None:
        made = [output for rule in self._workflow.rules if rule.name not in self for output in rule.output]
        folders = [output for output in made if output.is_directory]

        def among(outputs: list[Any], paths: Iterable[Path]) -> list[str]:
            return [path for path in map(str, paths) if any(output.match(path) for output in outputs)]

        for path, names in self.driver.inputs:
            named = [output for output in made if output.endswith(tuple(names))]
            inside = among(named, (path / name for name in names))
            self.suppliers += among(made, [path]) or inside or among(folders, path.parents)[:1]

    def open(self, forced: Collection[str], site: Site | None, held: ExitStack | None) -> None:
        def is_forced(name: str, files: Sequence[Path]) -> bool:
            return any(each in forced for each in (self._name(name), *map(str, files)))

        cores = self._workflow.resource_settings.cores
        self.driver.open(is_forced, site or (cores and min(cores, usable_cores())), held)
        self._define()

    def through(self, stage: Stage) -> Callable[[object], list[str]]:
        return lambda _wildcards: list(map(self._stamp, self.driver.through(stage)))

    def inputs(self, step: Step) -> Callable[[object], list[str]]:
        """Times count for nothing, and a step that stands waits for none that does not."""

        def paths(_wildcards: object) -> list[str]:
            own = self.suppliers if step.name == DATA else list(map(self._stamp, self.driver.before(step)))
            return own if step.name in self.driver.pending else list(map(ancient, own))

        return paths

    def outputs(self, step: Step) -> list[str]:
        # Snakemake would read brackets in a set's name as its own.
        files = [path for path in map(str, step.outputs) if not re.search("[{}<>]", path)]
        if self.driver.is_open and step.name not in self.driver.pending:
            files = [path for path in files if Path(path).exists()]
            if step.stage in ("score", "report"):
                files = [report(path, category=self.root) for path in files]
        return [self._stamp(step.name), *files]

    def any_output(self) -> str:
        steps = plan_steps(self.driver.options, Outline(dict.fromkeys((TRAIN, DEV, _ANY), 1), guesses=True))
        paths = [Path(self._stamp(_ANY)), *(path for step in steps for path in step.outputs)]
        pattern = "|".join(re.escape(str(path.relative_to(self.root))) for path in paths)
        return str(Path(self.root, "{file,_}")).replace("{file,_", "{file," + pattern.replace(_ANY, "[^/]+"))

    def threads(self, step: Step) -> int:
        if ExecutorSettings.chosen:
            # The profile says how many cores a job gets. This bounds a step's workers when they are on CPUs.
            return min(self._workflow.resource_settings.nodes or 1, _MOST_WORKERS) if step.on_slots else 1
        cores: int = self._workflow.resource_settings.cores or 1
        # Snakemake believes `--cores 64` on any machine, so there a job counts as several.
        return cores if step.on_slots else max(1, cores // usable_cores())

    def job(self, step: Step) -> str:
        return shlex.join([sys.executable, "-P", "-m", "orchestrator.workflow.job", self.root, step.name])

    def _define(self) -> None:
        workflow = self._workflow
        for old in (*self.steps, self._name("test_sets")):
            workflow._rules.pop(old, None)
        self.steps = {self._name(name): step for name, step in self.driver.steps.items()}
        workflow.modifier_stack.append(self._module)
        workflow.include(str(Path(__file__).with_name("steps.smk")))
        workflow.modifier_stack.pop()

    def _stamp(self, name: str) -> str:
        return str(Stamps(self.driver.experiment).path(name))
