"""Processes that share a transcriber's work: one for each core, and one on a GPU.

They are forked, so they start at once and share the network's weights with the caller. That is why they are
not the slots' resident workers, which also take their jobs in whole batches and not as a stream.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from orchestrator.errors import KorchError
from orchestrator.slots.local import POLL_SECONDS, LocalSlots
from orchestrator.slots.source import SlotRequest

UseGpu = Literal["yes", "no", "wait", "optional"]

JOB_SECONDS = 30
"""Of speech. The cut into jobs does not depend on the processes, so neither does any result."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Work = Callable[[list[Any]], list[Any]]

_inherited: list[Work] = []


class Workers:
    def __init__(
        self, processes: int, works: Sequence[Work], environment: Mapping[str, str] | None = None
    ) -> None:
        """With no `processes`, the caller's does the work."""
        self._works, self._ahead, self._pool = works, processes + 1, None
        if processes:
            fork = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(processes, fork, _start, (works, environment or {}))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def map(
        self,
        work: Callable[[list[_Item]], list[_Result]],
        items: Iterable[_Item],
        seconds: Callable[[_Item], float],
    ) -> Iterator[_Result]:
        """The results in order. Few items are read ahead, and a fault among them waits for its turn."""
        faults: list[Exception] = []
        jobs = _jobs(items, seconds, faults)
        for results in (
            self._in_order(self._pool, work, jobs) if self._pool else (_run(work, job) for job in jobs)
        ):
            yield from results
        if faults:
            raise faults[0]

    def _in_order(
        self, pool: ProcessPoolExecutor, work: Work, jobs: Iterable[list[Any]]
    ) -> Iterator[list[Any]]:
        running: deque[Future[list[Any] | Exception]] = deque()

        def oldest() -> list[Any]:
            if isinstance(results := running.popleft().result(), Exception):
                raise results
            return results

        try:
            for job in jobs:
                running.append(pool.submit(_serve, self._works.index(work), job))
                if len(running) > self._ahead:
                    yield oldest()
            while running:
                yield oldest()
        except BrokenProcessPool:
            raise KorchError("a worker was killed, perhaps for lack of memory. Use fewer --cores.") from None


@contextmanager
def held_gpu(use_gpu: UseGpu) -> Iterator[Mapping[str, str] | None]:
    """The environment that shows it to a process, or None if the work is left to the CPU."""
    request = SlotRequest(1, 1, use_gpu, label="korch transcribe", announce=False)
    with closing(LocalSlots(request)) as slots:
        while not (held := slots.acquire(1)):
            time.sleep(POLL_SECONDS)
        try:
            yield held[0].environment if held[0].environment["CUDA_VISIBLE_DEVICES"] else None
        finally:
            slots.release(held[0])


def _jobs(
    items: Iterable[_Item], seconds: Callable[[_Item], float], faults: list[Exception]
) -> Iterator[list[_Item]]:
    job, length = [], 0.0
    try:
        for item in items:
            job.append(item)
            if (length := length + seconds(item)) >= JOB_SECONDS:
                yield job
                job, length = [], 0.0
    except (KorchError, OSError) as error:
        faults.append(error)
    if job:
        yield job


_libraries = cache(ThreadpoolController)


def _run(work: Work, job: list[Any]) -> list[Any]:
    # A sum's bits depend on the number of threads.
    with _libraries().limit(limits=1, user_api="blas"):
        return work(job)


def _start(works: Sequence[Work], environment: Mapping[str, str]) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    _inherited[:] = works
    os.environ.update(environment)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _serve(work: int, job: list[Any]) -> list[Any] | Exception:
    try:
        return _run(_inherited[work], job)
    except KorchError as error:
        # Not all of its subclasses can be pickled.
        return KorchError(str(error))
