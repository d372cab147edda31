"""What `Device` asks of torch for a card. The card is a stand-in, and torch's switches are real."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from orchestrator.errors import KorchError
from orchestrator.runtime.device import Device
from orchestrator.slots.protocol import DeviceBusyError, DeviceUnusableError


@pytest.fixture
def card(monkeypatch):
    def of_capability(major, minor=0):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, minor))
        return Device("cuda")

    monkeypatch.setattr(Device, "_open_cuda", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    # Another test may have tuned this process for its CPU, which a card's worker never is.
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    yield of_capability
    torch.set_float32_matmul_precision(before)
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize(
    ("capability", "precision"), [((5, 2), "fp32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((9, 0), "bf16")]
)
def test_the_precision_follows_the_card(card, capability, precision):
    assert card(*capability).choose_precision("auto") == precision


def test_a_run_in_bf16_does_not_go_on_in_emulation(card):
    with pytest.raises(KorchError, match=r"a V100 lacks\. Set precision=fp16"):
        card(7).autocast("bf16")


@pytest.mark.parametrize("precision", ["tf32", "fp32"])
def test_only_tf32_allows_tensorfloat_and_a_module_can_still_use_torchs_switches(card, precision):
    card(8).autocast(precision)
    with torch.backends.cudnn.flags(enabled=False):
        assert not torch.backends.cudnn.enabled
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    assert [each.fp32_precision == "tf32" for each in backends] == [precision == "tf32"] * 3
    assert torch.get_float32_matmul_precision() == ("high" if precision == "tf32" else "highest")


def test_a_worker_has_its_own_stream_and_runs_its_own_backward_pass(card, monkeypatch):
    device, streams = card(8), []
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "set_stream", streams.append)
    for _ in range(2):
        with ThreadPoolExecutor(1, initializer=device.use_own_stream) as worker:
            assert not worker.submit(torch.autograd.is_multithreading_enabled).result()
    assert len(set(streams)) == 2 and torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize(
    ("text", "fault", "advice"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020).", DeviceUnusableError, "Update"),
        ("CUDA error: no kernel image is available for execution on the device", DeviceUnusableError, "fits"),
        ("CUDA error: out of memory", DeviceBusyError, "out of memory"),
    ],
)
def test_a_failure_to_start_cuda_is_the_devices_fault_and_not_the_runs(monkeypatch, text, fault, advice):
    def fail(*arguments, **options):
        raise RuntimeError(text)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(fault, match=advice):
        Device("cuda")
