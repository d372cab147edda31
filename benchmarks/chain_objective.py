"""LF-MMI's share of a training step on one CPU core, and how its cost grows with frames and arcs.

    benchmarks/run.sh chain-objective

The ratio is the rest of a step over the objective, so 1.5 is a share of 40%. It is for the an4_chain recipe,
on its own transcripts. The larger graphs come from made-up text.
"""

import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import Comparison, alternate, run_benchmark, shared_data
from benchmarks.made_up import made_up_graphs, made_up_job
from orchestrator.objectives.lfmmi.graphs import GraphMaker
from orchestrator.objectives.lfmmi.loss import lfmmi
from orchestrator.options import Options
from orchestrator.recipe.resolve import read_inputs, resolve_options
from orchestrator.runtime.cpu import tune_for_cpu
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext
from orchestrator.train.job import run_steps

AN4_FRAMES, AN4_WORDS = 267, range(4, 8)
# The size of Kaldi's TDNN-F recipes for hundreds of hours.
KALDI_SIZE = {"hidden_dim": 1536, "bottleneck_dim": 160, "num_hidden_layers": 14}
# The made-up phones and histories of three that give about 50,000, 100,000 and 200,000 arcs.
GRAPH_SIZES = (35, 1000), (51, 2000), (85, 4000)
FRAMES = 300, 600, 1200


class PeakMemory(TorchDispatchMode):
    """The most bytes in tensors that were made within it. The process's own size hides reused memory."""

    def __init__(self) -> None:
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if not any(each.alias_info for each in function._schema.returns):
            for tensor in filter(torch.is_tensor, result if isinstance(result, tuple) else [result]):
                storage = tensor.untyped_storage()
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage), None)
            self.peak = max(self.peak, sum(self._live.values()))
        return result


class Case:
    def __init__(self, maker: GraphMaker, transcripts: Sequence[Any], frames: int, options: Options) -> None:
        self._worker, self._options, self._examples = (
            WorkerState(Device("cpu")),
            options,
            (frames, maker, transcripts),
        )
        _, _, self._minibatch, steps = made_up_job(options, self._worker.device, *self._examples)
        shape = len(transcripts), self._minibatch.output_counts[0], 2 * maker.tree.num_pdfs
        self._logits = torch.randn(shape).to(DTYPES[steps.precision]).requires_grad_()
        self.arcs = len(maker.denominator()[0].weights)

    def objective(self) -> None:
        torch.autograd.grad(lfmmi(self._logits, self._minibatch), self._logits)

    def megabytes(self) -> float:
        with PeakMemory() as memory:
            self.objective()
        return memory.peak / 1e6

    def parts_of_a_step(self, repeats: int, **size: int) -> tuple[list[float], list[float]]:
        """CPU seconds of the objective, and of the rest."""
        options = self._options.model_copy(update=size)
        network, optimizer, minibatch, *rest = made_up_job(options, self._worker.device, *self._examples)

        def step() -> None:
            run_steps(self._worker, network, optimizer, [minibatch], *rest, JobContext())

        step()
        own, whole = alternate(repeats, lambda: seconds(self.objective), lambda: seconds(step))
        return own, [total - part for total, part in zip(whole, own, strict=True)]


def seconds(work: Callable[[], None]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def share(own: Sequence[float], rest: Sequence[float]) -> float:
    return 100 / (1 + statistics.median(rest) / statistics.median(own))


def an4_case() -> Case:
    options = resolve_options({"recipe": "an4_chain", "corpus": shared_data() / "corpora/an4"})
    inputs = read_inputs(options)
    lexicon, text = inputs.spelling.lexicon([]), [each.words for each in inputs.sets["train"]]
    words = list(lexicon.pronunciations)
    usual = [np.array([*map(words.index, each)]) for each in text if len(each) in AN4_WORDS]
    maker = GraphMaker.estimate(lexicon, text, words, options)
    return Case(maker, usual[: options.minibatch_size], AN4_FRAMES, options)


def made_up_case(maker: GraphMaker, frames: int) -> Case:
    """The transcripts are the same at every length, so that the frames alone grow."""
    options = Options(objective="lfmmi")
    return Case(maker, list(np.arange(options.minibatch_size * 8).reshape(-1, 8)), frames, options)


def main(repeats: int = 3) -> Comparison:
    tune_for_cpu()
    own, rest = an4_case().parts_of_a_step(7 * repeats)
    details = {"% of a step, an4_chain": share(own, rest)}
    makers = [made_up_graphs(*size) for size in GRAPH_SIZES]
    sizes = [*((maker, FRAMES[0]) for maker in makers), *((makers[-1], frames) for frames in FRAMES[1:])]
    print(f"{'arcs':>8}{'frames':>8}{'CPU s':>8}{'MB':>8}{'ns, each arc and output':>26}")
    for maker, frames in sizes:
        case = made_up_case(maker, frames)
        megabytes, cost = case.megabytes(), statistics.median(seconds(case.objective) for _ in range(repeats))
        each = 1e9 * cost / case.arcs / (frames // 3 * Options().minibatch_size)
        print(f"{case.arcs:>8}{frames:>8}{cost:>8.2f}{megabytes:>8.0f}{each:>26.2f}")
    largest = made_up_case(makers[-1], FRAMES[0])
    for name, size in ("Kaldi's size", KALDI_SIZE), ("the default size", {}):
        details[f"% of a step, largest graph, network of {name}"] = share(
            *largest.parts_of_a_step(repeats, **size)
        )
    samples = {"the objective": own, "the rest of a step": rest}
    return Comparison("CPU seconds", samples, more_is_better=False, target=1.5, details=details)


if __name__ == "__main__":
    run_benchmark(main)
