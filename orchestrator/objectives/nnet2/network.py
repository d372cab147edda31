"""nnet2's multi-splice network. `kaldi.nnet2.Nnet2` says what its description and its tensors are."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.networks.base import Dropout, Network
from orchestrator.objectives.nnet2 import weights as pnorm_weights
from orchestrator.objectives.nnet2.splicing import needed_times
from orchestrator.optimizers.affine import Affine

# Kaldi's floors.
_SMALLEST_MEAN_SQUARE = 2.0**-66
_SMALLEST_POSTERIOR = 1e-20
_SMALLEST_PRIOR = 1e-15


class Pnorm(Network):
    """Each layer runs once at each time that some output needs, so the labels of a chunk share the work."""

    scales: Tensor
    priors: Tensor
    pdf_of_unit: Tensor
    grown = staticmethod(pnorm_weights.grown)

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        layers, mixtures = description["layers"], description["mixtures"]
        self._splices = [description["splice"], *(layer["splice"] for layer in layers)]
        times = needed_times(self._splices, 1)
        self.margins = -times[0][0], times[0][-1]
        self._ivector_dim = description["ivector_dim"]
        self._training_stride: int = description.get("label_stride", 1)
        self._picks: dict[tuple[int, bool], list[Tensor]] = {}

        dim = description["lda_dim"]
        self.lda = Affine(pnorm_weights.spliced_dim(description), dim).requires_grad_(False)
        self.layers = nn.ModuleList()
        for layer, own_times in zip(layers, times[2:], strict=True):
            self.layers.append(_Layer(layer, dim, len(own_times)))
            dim = layer["output_dim"]
        self.output = Affine(dim, sum(mixtures))
        self.register_buffer("scales", torch.ones(sum(mixtures)))
        self.register_buffer("priors", torch.ones(len(mixtures)))
        pdf_of_unit = torch.from_numpy(np.repeat(np.arange(len(mixtures)), mixtures))
        self.register_buffer("pdf_of_unit", pdf_of_unit, persistent=False)

    @property
    def label_stride(self) -> int:
        return self._training_stride if self.training else 1

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None = None) -> Tensor:
        # `len` would fix a size in an exported graph.
        examples = features.shape[0]
        first, *picks = self._picks_for(features.shape[1] - sum(self.margins), features.device)
        rows = self._splice_input(features, first)
        # Features have a wide range, of which the transform keeps small differences.
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
            rows = self.lda(rows)
        for layer, pick, offsets in zip(self.layers, picks, self._splices[1:], strict=True):
            if len(offsets) > 1:
                dim = rows.shape[1]
                rows = rows.view(examples, -1, dim).index_select(1, pick).view(-1, len(offsets) * dim)
            rows = layer(rows)
        logits: Tensor = self.output(rows) * self.scales
        if len(self.pdf_of_unit) > len(self.priors):
            sums = logits.new_zeros(logits.shape[0], len(self.priors))
            logits = (
                sums.index_add(1, self.pdf_of_unit, logits.softmax(1)).clamp(min=_SMALLEST_POSTERIOR).log()
            )
        return logits.view(examples, -1, len(self.priors))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(2) - self.priors.log()

    @torch.no_grad()
    def finish(self, posteriors: Iterable[Tensor]) -> None:
        """As nnet-adjust-priors and nnet-normalize-stddev."""
        total = torch.stack([rows.sum(0) for rows in posteriors]).sum(0)
        priors = (total / total.sum()).clamp(min=_SMALLEST_PRIOR)
        self.priors.copy_(priors / priors.sum())
        for layer in self.layers:
            assert isinstance(layer, _Layer)
            layer.standardise()

    def _splice_input(self, features: Tensor, pick: Tensor) -> Tensor:
        spliced = features.index_select(1, pick).view(-1, len(self._splices[0]), features.shape[2])
        if not self._ivector_dim:
            return spliced.flatten(1)
        # As in Kaldi, the i-vector is that of the earliest frame.
        return torch.cat(
            [spliced[..., : -self._ivector_dim].flatten(1), spliced[:, 0, -self._ivector_dim :]], 1
        )

    def _picks_for(self, span: int, device: torch.device) -> list[Tensor]:
        """For each splice, the places in its input that it reads."""
        stride, key = self.label_stride, (span, self.training)
        if key not in self._picks:
            times = needed_times(self._splices, -(-span // stride), stride)
            times[0] = list(range(times[0][0], times[0][-1] + 1))
            places = (
                np.searchsorted(below, np.add.outer(above, offsets).ravel())
                for below, above, offsets in zip(times, times[1:], self._splices, strict=False)
            )
            picks = [torch.from_numpy(each).to(device, non_blocking=True) for each in places]
            # Those of training stay, as a CUDA graph may read them.
            self._picks = {old: kept for old, kept in self._picks.items() if old[1]} | {key: picks}
        return self._picks[key]


class _Layer(Affine):
    def __init__(self, layer: Mapping[str, Any], input_dim: int, uses_per_label: int) -> None:
        super().__init__(input_dim * len(layer["splice"]), layer["dim"], uses_per_label)
        self._kind, self._power, self._normalise = layer["kind"], layer["p"], layer["normalise"]
        self._output_dim = layer["output_dim"]

    def forward(self, rows: Tensor) -> Tensor:
        rows = super().forward(rows)
        if self._kind != "pnorm":
            rows = rows.relu() if self._kind == "relu" else rows.tanh()
        elif self._power == 2:
            rows = _GroupNorms.apply(rows.view(rows.shape[0], -1, self._output_dim))
        else:
            rows = torch.linalg.vector_norm(
                rows.view(rows.shape[0], -1, self._output_dim), self._power, dim=1
            )
        if self._normalise:
            rows = functional.rms_norm(rows.float(), (self._output_dim,), eps=_SMALLEST_MEAN_SQUARE)
        return rows

    def standardise(self) -> None:
        """Gives the parameters a deviation of 1, where the normalisation makes their scale irrelevant."""
        if self._kind == "pnorm" and self._normalise:
            deviation = torch.cat([self.weight.flatten(), self.bias]).std(correction=0)
            self.weight.div_(deviation)
            self.bias.div_(deviation)


class _GroupNorms(torch.autograd.Function):
    """The 2-norms of [row, member, group]. Autograd's own would pass over the wide tensor several times."""

    @staticmethod
    def forward(context: Any, members: Tensor) -> Tensor:
        wide = members.float() if members.dtype == torch.float16 else members
        norms = (wide * wide).sum(1).float().sqrt()
        context.save_for_backward(members, norms)
        return norms

    @staticmethod
    def backward(context: Any, derivative: Tensor) -> Tensor:
        members, norms = context.saved_tensors
        factors = torch.where(norms > 0, derivative / norms, 0)
        if members.dtype != torch.float16:
            factors = factors.to(members.dtype)
        result: Tensor = (members * factors[:, None]).to(members.dtype)
        return result
