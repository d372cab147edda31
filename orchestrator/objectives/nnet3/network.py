"""An nnet3 network in torch. Each node is computed only at the frames that the outputs need."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.kaldi.nnet3.nodes import INPUT, Frames, Term
from orchestrator.kaldi.nnet3.weights import Layout, module_name
from orchestrator.networks.base import Dropout, Network
from orchestrator.objectives.nnet3.layers import LAYERS, BatchNorm, Mask, Relu, Weighted

# Kaldi constrains each matrix after one step in four, at random.
_STEPS_BETWEEN_CONSTRAINTS = 4


class Nnet3Network(Network):
    """A frame of `features` ends with the i-vector. The outputs stand side by side in the result.

    Batch-norm sees all that it is given, so a minibatch for training must have no padding.
    """

    takes_padding, draws_noise = False, True
    last_chunks = 0
    """Of the last pass in training. Kaldi's l2 grows with them."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        self._layout = layout = Layout.of(description)
        self._outputs, self.margins = description["outputs"], layout.margins
        self.num_pdfs: int = description["num_pdfs"]
        self.input_dims = layout.nodes[INPUT].dim, description["feature_dim"] - layout.nodes[INPUT].dim
        self.spare_frames = self.margins[1] + self.subsampling - 1 - layout.frames[INPUT].last
        """At the end of `features`, which no output reads."""
        fields = description["components"]
        self.layers = {
            name: LAYERS[fields[name]["kind"]](fields[name], layout.shapes[name])
            for name in layout.components
        }
        self.components = nn.ModuleDict({module_name(name): layer for name, layer in self.layers.items()})
        self._constrained: dict[tuple[torch.Size, float], list[Weighted]] = defaultdict(list)
        for layer in self.layers.values():
            if isinstance(layer, Weighted) and (scale := layer.fields.get("OrthonormalConstraint")):
                self._constrained[layer.weight.shape, scale].append(layer)

    def forward(
        self, features: Tensor, output_frames: Tensor | None = None, dropout: Dropout | None = None
    ) -> Tensor:
        layout, (left, right) = self._layout, self.margins
        given, columns = Frames(-left, right + self.subsampling - 1, 1), self.input_dims[0]
        values: dict[str, Tensor] = {}
        if self.training:
            self.last_chunks = len(features)
        for name, frames in layout.frames.items():
            node = layout.nodes[name]
            if not node.parts:
                own = features[:, :, :columns] if name == INPUT else features[:, :, columns:]
                values[name] = own.transpose(0, 1)[frames.within(given)].contiguous()
                continue
            offsets = layout.shapes[node.component].offsets if node.component else [0]
            read = frames.spliced(offsets)
            parts = [self._sum(part, read, values) for part in node.parts]
            value = torch.cat(parts, 2) if len(parts) > 1 else parts[0]
            if node.component:
                taps = [frames.shifted(offset).within(read) for offset in offsets]
                value = self.layers[node.component](value, taps, dropout.noise if dropout else None)
            elif node.first_column is not None:
                value = value.narrow(2, node.first_column, node.dim)
            values[name] = value
        return torch.cat([values[name].float().transpose(0, 1) for name in self._outputs], 2)

    def _sum(self, terms: Sequence[Term], frames: Frames, values: Mapping[str, Tensor]) -> Tensor:
        total = None
        # A term without a factor comes first, so that each of the others takes one operation.
        for term in sorted(terms, key=lambda term: term.scale != 1):
            have, want = self._layout.frames[term.node], frames.shifted(term.offset)
            value = values[term.node] if have == want else values[term.node][want.within(have)]
            if total is None:
                total = value if term.scale == 1 else value * term.scale
            elif term.scale:
                total = torch.add(total, value, alpha=term.scale)
        assert total is not None
        return total

    def hidden_matrices(self) -> set[str]:
        """For Muon: all but those that have a row for each pdf."""
        return {
            name for name, each in self.named_parameters() if each.ndim == 2 and len(each) != self.num_pdfs
        }

    @contextmanager
    def gathering_statistics(self) -> Iterator[None]:
        """Afterwards they are those of the passes inside, all weighed alike."""
        norms = [layer for layer in self.layers.values() if isinstance(layer, BatchNorm)]
        self.forget_statistics()
        for layer in norms:
            layer.decay = 1.0
        try:
            yield
        finally:
            for layer in norms:
                layer.decay = BatchNorm.decay

    def forget_statistics(self) -> None:
        for layer in self.layers.values():
            if isinstance(layer, Relu) or (isinstance(layer, BatchNorm) and not layer.frozen):
                layer.sums.zero_()

    def set_dropout(self, proportions: Sequence[tuple[str, float]]) -> None:
        """By patterns of the components' names. The last that fits holds, or else the model's own."""
        for name, layer in self.layers.items():
            if isinstance(layer, Mask):
                fitting = [proportion for pattern, proportion in proportions if fnmatchcase(name, pattern)]
                layer.proportion.fill_(fitting[-1] if fitting else layer.fields["DropoutProportion"])

    @torch.no_grad()
    def after_step(self, steps: int) -> None:
        if steps % _STEPS_BETWEEN_CONSTRAINTS == 0:
            for ((rows, columns), scale), layers in self._constrained.items():
                wide = [layer.weight if rows <= columns else layer.weight.T for layer in layers]
                torch._foreach_copy_(wide, _nearer_orthonormal(torch.stack(wide), scale).unbind())


def _nearer_orthonormal(matrices: Tensor, scale: float) -> Tensor:
    """Povey et al., Interspeech 2018. With a negative `scale`, each of the matrices keeps its own."""
    gram = matrices @ matrices.mT
    if scale > 0:
        return torch.baddbmm(matrices, gram, matrices, beta=1.5, alpha=-0.5 / scale**2)
    trace = matrices.square().sum((1, 2), keepdim=True).clamp(min=1e-15)
    square = gram.square().sum((1, 2), keepdim=True).clamp(min=1e-30) / trace
    # Far from the goal, a whole step might not converge.
    spread = square * gram.shape[1] / trace
    speed = 0.5 - 0.25 * (spread > 1.02) - 0.125 * (spread > 1.1)
    return torch.baddbmm(matrices * (1 + speed), gram * (speed / square), matrices, alpha=-1)
