import subprocess
import sys

PROBE = """
import resource, threading, torch
from orchestrator.runtime.cpu import tune_for_cpu

def step():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    tensors = [torch.ones(10_000_000) for _ in range(2)]
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

tune_for_cpu()
torch.get_float32_matmul_precision()  # a module may ask
torch.set_num_threads(1)
left, right = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
exact = left.double() @ right.double()
print(float((left @ right - exact).norm() / exact.norm()))
threading.Thread(target=lambda: print(min(step() for _ in range(8)))).start()
"""


def test_a_tuned_worker_multiplies_in_true_fp32_and_reuses_its_memory():
    error, page_faults = map(float, subprocess.check_output([sys.executable, "-c", PROBE]).split())
    assert error < 1e-5
    assert page_faults < 20


KERNELS_PROBE = """
import sys, torch
from orchestrator.workflow.worker import open_device

open_device(sys.argv[1], "train.last", "cpu")
for frames in (20, 20, *range(21, 100), 20):
    torch.conv2d(torch.ones(2, 1, frames, 8), torch.ones(4, 1, 5, 5))
"""


def test_a_worker_for_utterances_forgets_the_kernels_of_old_shapes(reference):
    command, env = [sys.executable, "-c", KERNELS_PROBE, reference.exp], {"ONEDNN_VERBOSE": "profile_create"}
    lines = subprocess.check_output(command, env=reference.env | env, text=True).splitlines()
    assert sum("cache_miss,cpu,convolution" in line and "_ih20oh" in line for line in lines) == 2


OPENBLAS_PROBE = """
import numpy as np, pytest, torch
from unittest import mock
from orchestrator.runtime import cpu

def products():
    random = torch.Generator().manual_seed(0)
    left, right, addend = (torch.randn(*shape, generator=random) for shape in ((40, 60), (60, 30), (40, 30)))
    weight, bias = right.T.clone().requires_grad_(), addend[0].clone().requires_grad_()
    rows = left.clone().requires_grad_()
    # The derivative of a sum is one number with strides of 0.
    torch.nn.functional.linear(rows, weight, bias).sum().backward()
    return [
        rows.grad, weight.grad, left[:, ::2] @ right[:30], (1e30 * left.abs()) @ (1e30 * right.abs()),
        torch.addmm(addend, left, right, alpha=-2), torch.addmm(addend * torch.nan, left, right, beta=0),
        left.double() @ right.double(), left.bfloat16() @ right.bfloat16(), left[:1] @ right,
    ]

expected = products()
cpu._FEWEST_MULTIPLICATIONS = 10_000
cpu.multiply_with_openblas()
with mock.patch.object(np, "matmul", wraps=np.matmul) as matmul:
    torch.testing.assert_close(products(), expected, atol=1e-4, rtol=0)
assert matmul.call_count == 6, matmul.call_count
with pytest.raises(RuntimeError, match="cannot be multiplied"):
    torch.ones(40, 60) @ torch.ones(50, 30)
"""


def test_openblas_takes_the_large_fp32_products_and_gives_torchs_results_with_no_warning():
    done = subprocess.run([sys.executable, "-c", OPENBLAS_PROBE], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
