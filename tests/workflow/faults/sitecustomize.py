"""Makes korch's real worker misbehave, as KORCH_TEST_FAULTS says. Python imports this at every start.

jobs:     {"ITERATION.JOB": [fault, ...]}, one fault for each attempt at that job, in order
          "long" is none: the job only writes its model to a file, as a long one does
evaluations: {"ITERATION": "fail" or "hang"}. The fault "await" holds a job until its model has been evaluated
busy:     how many workers find their device busy or unavailable
standin:  compute on the CPU where the slot is a stand-in GPU
reading:  seconds that each read of an utterance's features takes
memory:   bytes of a real GPU that a worker may use
late:     seconds until a model or a stamp can be seen by other jobs and workers
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def install(faults):
    import torch

    from orchestrator.evaluation import job as evaluation
    from orchestrator.runtime import device
    from orchestrator.slots.worker import _Server
    from orchestrator.train import job

    directory = Path(faults["directory"])
    open_device, train = device.Device.__init__, job.train

    def take(name, count):
        """The next of `count` turns, across all workers."""
        for turn in range(count):
            try:
                (directory / f"fault.{name}.{turn}").touch(exist_ok=False)
            except FileExistsError:
                continue
            return turn
        return None

    def faulty_open(self, kind):
        if take("busy", faults.get("busy", 0)) is not None:
            with device.naming_faults():
                raise torch.AcceleratorError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        open_device(self, "cpu" if faults.get("standin") else kind)
        if "memory" in faults:
            torch.cuda.set_per_process_memory_fraction(faults["memory"] / torch.cuda.mem_get_info()[1])

    def faulty_train(lane, task, context):
        output = task.output
        planned = faults.get("jobs", {}).get(output.stem, [])
        turn = take(output.stem, len(planned))
        fault = None if turn is None else planned[turn]
        if fault == "crash":
            print("about to crash", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(3600)
        while fault == "pause" and not (directory / "go").exists():
            context.heartbeat()
            time.sleep(0.02)
        while fault == "await" and not (directory / f"evaluated.{task.model.stem}").exists():
            context.heartbeat()
            time.sleep(0.02)
        if fault == "oom":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if fault == "lost":
            raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
        if fault == "nan":
            task = task.model_copy(update={"learning_rate": 1e38})
        if fault in ("cut", "long"):
            task = task.model_copy(update={"shared": task.shared._replace(seconds=0)})
        if fault == "behind":
            task = task.model_copy(update={"learning_rate": 10.0})
        result = train(lane, task, context)
        if fault == "behind":
            result["objective"] -= 5
        if fault == "cut":
            os.truncate(output, 1000)
        return result

    evaluate, send, marks = evaluation.evaluate, _Server._send, []

    def faulty_evaluate(lane, task, context):
        iteration = task.model.stem
        marks.append(directory / f"evaluated.{iteration}")
        fault = faults.get("evaluations", {}).get(iteration)
        if fault == "fail":
            raise ZeroDivisionError("a bug")
        if fault == "hang":
            marks.pop().touch()
            time.sleep(3600)
        return evaluate(lane, task, context)

    def marking_send(self, message):
        send(self, message)
        if marks and b'"heartbeat"' not in message:
            marks.pop().touch()

    if "reading" in faults:
        from orchestrator.features.store import FeatureSet

        read = FeatureSet.read_into
        FeatureSet.read_into = lambda *arguments: time.sleep(faults["reading"]) or read(*arguments)

    device.Device.__init__, job.train = faulty_open, faulty_train
    evaluation.evaluate, _Server._send = faulty_evaluate, marking_send


if "orchestrator.workflow.job" in sys.orig_argv and "evaluations" in os.environ["KORCH_TEST_FAULTS"]:
    from orchestrator.evaluation.budget import Budget

    # A job that awaits its model's evaluation earns the evaluator nothing meanwhile.
    Budget.has_pace = Budget.affords_start = lambda *_: True
    Budget.grant = lambda _: {"objective": 1e9, "wer": 1e9}


def show_files_late(seconds):
    """Whatever another process has written less than `seconds` ago is missing, as it can be on NFS."""
    from orchestrator.base import tensors

    exists, replace, safe_open, own = Path.exists, Path.replace, tensors.safe_open, set()

    def is_hidden(path):
        if path.suffix not in (".safetensors", ".done") or path in own or not exists(path):
            return False
        return time.time() - path.stat().st_ctime < seconds

    def open_late(path, *arguments):
        if is_hidden(path):
            raise FileNotFoundError(path)
        return safe_open(path, *arguments)

    Path.exists = lambda path: not is_hidden(path) and exists(path)
    Path.replace = lambda path, target: own.add(target) or replace(path, target)
    tensors.safe_open = open_late


# Not further on in the line, where a program that will start the worker has it.
module = sys.orig_argv[3] if sys.orig_argv[1:3] == ["-P", "-m"] else None
if module in ("orchestrator.workflow.worker", "orchestrator.workflow.job"):
    chosen = json.loads(os.environ["KORCH_TEST_FAULTS"])
    if "late" in chosen:
        show_files_late(chosen["late"])
    if module == "orchestrator.workflow.worker":
        install(chosen)
