"""The disk that a run needs, from a sample of its input. A run and `korch plan` go by the same figures."""

from collections.abc import Collection
from functools import cache, cached_property
from typing import TYPE_CHECKING

from orchestrator.corpus.audio import estimate_seconds
from orchestrator.corpus.sampling import sampled_sum
from orchestrator.corpus.utterance import Utterance
from orchestrator.decode import posteriors
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.features.extract import estimate_bytes, matrix_shape
from orchestrator.registry import OBJECTIVES
from orchestrator.stages.decode import forward
from orchestrator.stages.egs import EGS
from orchestrator.stages.features import extract
from orchestrator.stages.step import Step

if TYPE_CHECKING:
    from orchestrator.objectives import EgsEstimate
    from orchestrator.staleness.run import Run

_FLOAT_BYTES = 4


class Sizes:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self.frames = cache(self._estimate_frames)

    @cached_property
    def egs(self) -> "EgsEstimate":
        return OBJECTIVES[self._run.options.objective].estimate_egs(self._run)

    def written_by(self, steps: Collection[Step]) -> dict[str, int]:
        """Bytes by their use. The checkpoints' size is known only once a network has been built."""
        run, options = self._run, self._run.options
        sizes = dict.fromkeys(("features", "egs", "decoding"), 0)
        for name, utterances in run.inputs.sets.items():
            if shards := [step for step in steps if step.work is extract and step.set == name]:
                whole = estimate_bytes(utterances, run.feature_config, options.speeds_of(name))
                sizes["features"] += whole * len(shards) // shards[0].parts
        for step in steps:
            if step.name == EGS and self.egs.label_bytes:
                sizes["egs"] = self.egs.label_bytes * (self.frames(TRAIN) + self.frames(DEV))
            elif step.work is forward:
                outputs = self.frames(step.set) // options.frame_subsampling_factor
                sizes["decoding"] += min(outputs * self.egs.units * _FLOAT_BYTES, posteriors.MOST_BYTES)
        return {use: size for use, size in sizes.items() if size}

    def _estimate_frames(self, name: str) -> int:
        config = self._run.feature_config
        # A frame needs a whole window, so an utterance has a few less than its duration would hold.
        lost = (
            float(config["frame-length"]) / float(config["frame-shift"]) - 0.5 if config["snip-edges"] else 0
        )

        def frames(each: Utterance) -> float:
            if each.features:
                return matrix_shape(each.features, each)[0]
            whole = estimate_seconds(each) / config.frame_shift_seconds
            return sum(max(0, whole / speed - lost) for speed in self._run.options.speeds_of(name))

        return round(sampled_sum(frames, self._run.inputs.sets[name]))
