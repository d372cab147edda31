"""The real trainer on stand-in GPUs: real NVML calls, locks and workers, with the arithmetic on the CPU."""

from collections import Counter

import numpy as np
from safetensors.numpy import load_file

from tests.slots.standin import StandIn


def on_standin_gpus(project, cards, **faults):
    gpus = StandIn(project.directory, cards)
    project.env = gpus.environment(project.env)
    project.inject(standin=True, **faults)
    return gpus


def test_a_ramp_of_3_to_18_runs_as_written_on_two_gpus(finished):
    gpus = on_standin_gpus(finished, 2)
    output = finished.run(
        "train", "--resources", "gpu=4", stage="train", num_jobs_initial=3, num_jobs_final=18, num_epochs=20
    )
    assert "gpu=4 is more than can be used here, so the slots are 2 GPUs" in output
    assert "less than samples_per_iter, so that the data suffices for 18 jobs" in output
    records = finished.records()
    jobs = Counter(record["iteration"] for record in records)
    assert [jobs[x] for x in range(34)] == [int(0.5 + 3 + 15 * x / 34) for x in range(34)]
    assert {record["device"] for record in records} == set(gpus.uuids)
    for uuid in gpus.uuids:
        spans = sorted((record["start"], record["end"]) for record in records if record["device"] == uuid)
        assert all(spans[k][1] <= spans[k + 1][0] for k in range(len(spans) - 1))


def test_busy_lost_and_shared_gpus_change_no_weight(finished, reference):
    on_standin_gpus(finished, 2, busy=1, jobs={"10.2": ["lost"]})
    output = finished.run("combine", "--resources", "gpu=2", stage=4, jobs_per_gpu=2)
    assert "busy or unavailable" in output and "uncorrectable ECC" in output
    assert finished.tensors() == reference.tensors()


def test_out_of_memory_lowers_sharing_and_then_splits_minibatches(finished, reference):
    on_standin_gpus(finished, 1, jobs={"10.1": ["oom"], "11.1": ["oom"]})
    before = len(finished.records())
    finished.run("train", "--resources", "gpu=1", stage=10, jobs_per_gpu=2)
    splits = {(record["iteration"], record["splits"]) for record in finished.records()[before:]}
    assert splits == {(10, 1), (11, 2)}

    def model(project, iteration):
        return load_file(project.exp / f"train/{iteration}.safetensors")

    for name, tensor in model(finished, 11).items():
        np.testing.assert_array_equal(tensor, model(reference, 11)[name])
    # Only the order of sums and the draws of dropout differ.
    step, split_step = (
        model(each, 12)["input.weight"] - model(each, 11)["input.weight"] for each in (reference, finished)
    )
    assert np.linalg.norm(split_step - step) < 0.2 * np.linalg.norm(step)


def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_week_on_the_cpu(finished):
    on_standin_gpus(finished, 1)
    finished.inject()
    output = finished.run("train", stage=11, status=1)
    assert "was built without CUDA" in output or "cannot use this GPU" in output
