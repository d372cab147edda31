"""One step of training: augmentation, forward pass, objective, backward pass and update."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.base.console import warn
from orchestrator.networks.base import Dropout, Network
from orchestrator.optimizers.base import JobOptimizer
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.augment import perturb, spec_augment
from orchestrator.runtime.casts import call_in
from orchestrator.runtime.compiling import compilers_turn
from orchestrator.runtime.device import DTYPES, Device, naming_faults
from orchestrator.runtime.graphs import Bucket, Buckets, Graphs
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.noise import Noise
from orchestrator.slots.worker import DeviceLostError, OutOfMemoryError

KERNEL, FUSED, GRAPH = "kernel", "fused", "graph"

_NAMES = {KERNEL: "the objective's Triton kernel", FUSED: "casting in one launch", GRAPH: "the CUDA graph"}


class Stepper:
    """Takes the plain path but for its `paths`. Nothing here reads a value back from the device."""

    def __init__(
        self,
        device: Device,
        network: Network,
        optimizer: JobOptimizer,
        options: Options,
        precision: str,
    ) -> None:
        """Its graphs hold the options as constants."""
        self.device, self.network, self.optimizer = device, network, optimizer
        self.options, self.precision = options, precision
        criterion = OBJECTIVES[options.objective].criterion.configured(options)
        self.plain_objective, self.kernel_objective = criterion.loss, criterion.kernel
        self.paths: set[str] = set()
        self.fallbacks: list[str] = []
        self.checked = False
        self.total = torch.zeros((), device=device.torch)
        """The job's summed objective."""
        self.graphs = Graphs()
        # Only a kernel knows to pass over padding.
        self._buckets = Buckets(pad=self.kernel_objective is not None, pad_features=network.takes_padding)
        self._seed = torch.zeros((), dtype=torch.int64, device=device.torch)

    def start_job(self, seed: int) -> None:
        self._job_seed = seed
        self.total.zero_()

    def step(self, minibatch: Minibatch, splits: int = 1, *, replay: bool = True) -> None:
        kind = self.optimizer.begin_step()
        seed = self._job_seed + self.optimizer.steps * 0x9E3779B1_7F4A7C15 % 2**62
        self._seed.fill_(seed)
        with self.network.seeded(seed):
            wanted = GRAPH in self.paths and kind is not None and minibatch.is_replayable
            if wanted and (bucket := self._buckets.holding(minibatch.tensors())):
                launch = partial(self._launch, _held_in(bucket, minibatch), 1)
                self.graphs.time(self._graph(bucket, kind, launch) if replay else launch)
            else:
                self._launch(minibatch, splits)
        self.optimizer.end_step()
        self.network.after_step(self.optimizer.steps)

    def padded(self, minibatch: Minibatch) -> Minibatch:
        """As a graph would read it, until the next step."""
        bucket = self._buckets.holding(minibatch.tensors())
        return _held_in(bucket, minibatch) if bucket else minibatch

    def logits(self, part: Minibatch, first_row: int = 0) -> Tensor:
        options, features = self.options, part.features
        noise = Noise(self._seed, range(first_row, first_row + len(features)))
        lengths = part.output_frames * self.network.subsampling
        if options.perturbation:
            features = perturb(features, lengths, options.perturbation, noise)
        if options.frequency_mask or options.time_mask:
            features = spec_augment(features, lengths, options.frequency_mask, options.time_mask, noise)
        is_noisy = options.dropout or self.network.draws_noise
        rest = part.output_frames, Dropout(options.dropout, noise) if is_noisy else None
        if FUSED in self.paths:
            return call_in(DTYPES[self.precision], self.network, features, *rest)
        with self.device.autocast(self.precision):
            logits: Tensor = self.network(features, *rest)
        return logits

    def objective(self, logits: Tensor, part: Minibatch) -> Tensor:
        fast = self.kernel_objective if KERNEL in self.paths else None
        return (fast or self.plain_objective)(logits, part)

    def attempt(self, path: str, work: Callable[[], str | None]) -> None:
        """Gives the path up if `work` fails, or says what is wrong with it."""
        try:
            with naming_faults():
                fault = work()
        except (OutOfMemoryError, DeviceLostError):
            raise
        except Exception as error:
            self.network.zero_grad()
            fault = f"it failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if fault:
            self.give_up(path, reason=fault)

    def give_up(self, *paths: str, reason: str) -> None:
        self.paths -= set(paths)
        names = " and ".join(_NAMES[path] for path in paths)
        self.fallbacks.append(f"the plain path takes the place of {names}, as {reason}")
        warn(self.fallbacks[-1])

    def _graph(self, bucket: Bucket, kind: Hashable, launch: Callable[[], None]) -> Callable[[], None]:
        """A shape's first step is not captured, as that is when cuBLAS, cuDNN and Triton set up."""

        def capture() -> None:
            bucket.graphs[kind] = self.graphs.capture(launch)

        if kind not in bucket.graphs:
            bucket.graphs[kind] = None
        elif bucket.graphs[kind] is None:
            self.attempt(GRAPH, capture)
        return bucket.graphs[kind] or launch

    def _launch(self, minibatch: Minibatch, splits: int) -> None:
        frames, first_row = minibatch.output_frames.sum(), 0
        # The parts' gradients add up to the whole's, so running out of memory changes only the rounding.
        for part in minibatch.split(splits) if splits > 1 else [minibatch]:
            value = self.objective(self.logits(part, first_row), part)
            # Compiled layers compile their backward pass when it first runs.
            with compilers_turn() if self.options.compile else nullcontext():
                self.optimizer.backward(value, frames)
            self.total += value.detach()
            first_row += len(part.features)
        self.optimizer.step()


def _held_in(bucket: Bucket, minibatch: Minibatch) -> Minibatch:
    fields: dict[str, Any] = bucket.tensors
    return replace(minibatch, **fields)
