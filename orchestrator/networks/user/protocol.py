"""Checks that a module keeps to the protocol, before any time is spent on training it."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from orchestrator.errors import KorchError
from orchestrator.networks.base import Network

_TRIED_OUTPUT_FRAMES = 40


def _breach(model: str, problem: str) -> KorchError:
    return KorchError(f"model={model}: {problem} See docs/reference/models.md.")


def check_state(model: str, module: nn.Module) -> None:
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise _breach(model, f"{name} is not a tensor, so it cannot be averaged. Keep it in a buffer.")
        if nn.parameter.is_lazy(value):
            raise _breach(model, f"{name} has no shape yet. Give its lazy layer a size.")
        if value.is_complex() or (value.is_floating_point() and value.dtype != torch.float32):
            raise _breach(model, f"{name} is {value.dtype}. Make it float32, and use the option precision=.")
        if not value.isfinite().all():
            problem = f"{name} is not finite, which marks a job as diverged."
            raise _breach(model, f"{problem} Register a constant with persistent=False.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise _breach(model, "it has no parameters to train. Keep lists of layers in an nn.ModuleList.")


def check_logits(model: str, logits: object, features: Tensor, subsampling: int, outputs: int) -> None:
    if not isinstance(logits, Tensor):
        raise _breach(model, f"forward returned a {type(logits).__name__}. Return the logits alone.")
    batch, frames = features.shape[0], features.shape[1] // subsampling
    fits = logits.ndim == 3 and (logits.shape[0], logits.shape[2]) == (batch, outputs)
    # A padded convolution can make a frame more.
    if not (fits and frames <= logits.shape[1] <= frames + 1):
        advice = "Return [utterance, frame, output]."
        if fits:
            advice = (
                f"With frame_subsampling_factor={subsampling} it must give one frame in {subsampling}. "
                "Set that option to the module's own stride, and pad its convolutions."
            )
        raise _breach(
            model,
            f"forward turned features of shape {list(features.shape)} into {list(logits.shape)}, "
            f"not {[batch, frames, outputs]}. {advice}",
        )


def check_behaviour(model: str, network: Network, feature_dim: int) -> None:
    """A job must depend on nothing but the stored model and its seed. The network is left as it was."""
    shape = 2, _TRIED_OUTPUT_FRAMES * network.subsampling, feature_dim
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    output_frames = torch.tensor([_TRIED_OUTPUT_FRAMES, _TRIED_OUTPUT_FRAMES // 2])
    stored = {name: value.clone() for name, value in network.state_dict().items()}

    def run(*, training: bool) -> Tensor:
        with network.seeded(0) if training else nullcontext():
            logits: Tensor = network.train(training)(features, output_frames)
        network.load_state_dict(stored)
        return logits

    decoded, trained = run(training=False), run(training=True)
    if not (decoded.isfinite().all() and trained.isfinite().all()):
        raise _breach(
            model, "its logits are not finite, even before training. Check its masks and divisions."
        )
    unstored = "Keep what changes in a buffer that state_dict() holds."
    if not torch.equal(run(training=True), trained):
        raise _breach(model, f"the same weights, input and seed gave other logits a second time. {unstored}")
    if not torch.equal(run(training=False), decoded):
        problem = "in eval mode, the same weights and input gave other logits a second time."
        raise _breach(model, f"{problem} Draw random numbers only if self.training. {unstored}")
