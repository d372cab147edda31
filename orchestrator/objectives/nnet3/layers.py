"""nnet3's components in torch. Each maps [frame, chunk, dim] to the same, so a shift in time is a view."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.kaldi.nnet3.components import Shape
from orchestrator.runtime.noise import Noise

Fields = Mapping[str, Any]

# Self-repair looks at, and acts on, only some frames. Kaldi takes all those of every other minibatch.
_SAMPLED_FRAME_STEP = 7


class Layer(nn.Module):
    """`taps` has the input's frames for each of the component's offsets. Only training gives `noise`."""

    def __init__(self, fields: Fields, shape: Shape) -> None:
        super().__init__()
        self.fields, self.shape = fields, shape

    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        raise NotImplementedError


class Weighted(Layer):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, fields: Fields, shape: Shape) -> None:
        super().__init__(fields, shape)
        self.learns = "LearningRate" in fields and fields.get("LearningRateFactor", 1) != 0
        shapes = (
            fields.get("LinearParams", fields.get("Params"))["shape"],
            fields.get("BiasParams", {}).get("shape"),
        )
        for name, size in zip(("weight", "bias"), shapes, strict=True):
            if self.learns and size and size[0]:
                self.register_parameter(name, nn.Parameter(torch.zeros(size)))
            else:
                self.register_buffer(name, torch.zeros(size) if size and size[0] else None)


class Affine(Weighted):
    """Tdnn, NaturalGradientAffine, Affine and Linear. It copies the narrower of its input and its output."""

    observer: Callable[[Tensor, Sequence[slice], Tensor], None] | None = None
    """Gets the input, its taps and the output's derivative, in the backward pass."""

    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        if len(taps) > 1 and self.shape.outputs < self.shape.inputs and taps[0].step == 1:
            stacked = self.weight.unflatten(1, (len(taps), -1)).transpose(0, 1).flatten(0, 1)
            products = functional.linear(inputs, stacked).chunk(len(taps), 2)
            outputs = products[0][taps[0]]
            for product, tap in zip(products[1:], taps[1:], strict=True):
                outputs = outputs + product[tap]
            if self.bias is not None:
                outputs = outputs + self.bias.to(outputs.dtype)
        else:
            if len(taps) > 1:
                inputs, taps = torch.cat([inputs[tap] for tap in taps], 2), [slice(None)]
            outputs = functional.linear(inputs, self.weight, self.bias)
        if self.observer and outputs.requires_grad:
            outputs.register_hook(partial(self.observer, inputs.detach(), taps))
        return outputs


class FixedAffine(Weighted):
    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        # It reads features that are not yet normalised, of which 16 bits would keep too little.
        with torch.autocast(inputs.device.type, enabled=False):
            return functional.linear(inputs.float(), self.weight, self.bias)


class Convolution(Weighted):
    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        fields, heights = self.fields, sorted({height for _, height in self.fields["Offsets"]})
        subsampling = fields["HeightSubsampleOut"]
        below = -heights[0]
        above = (fields["HeightOut"] - 1) * subsampling + heights[-1] + 1 - fields["HeightIn"]
        images = inputs.unflatten(2, (fields["HeightIn"], -1)).permute(1, 3, 0, 2)
        # The convolution's own padding is the same on both sides, and costs no copy.
        if below < 0 or not 0 <= below - above < subsampling:
            images, below = functional.pad(images, (below, above)), 0
        gaps = [each[1] - each[0] if each[1:] else 1 for each in ([tap.start for tap in taps], heights)]
        outputs = functional.conv2d(
            images.contiguous(memory_format=torch.channels_last),
            self.weight.unflatten(1, (len(taps), len(heights), -1)).permute(0, 3, 1, 2),
            self.bias,
            stride=(taps[0].step, subsampling),
            padding=(0, below),
            dilation=gaps,
        )
        return outputs.permute(2, 0, 3, 1).contiguous().flatten(2)


class Attention(Layer):
    """Povey et al., ICASSP 2018. A head's input is a key, a value, a query, and a score for each offset."""

    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        fields, own = self.fields, taps[self.fields["NumLeftInputs"]]
        sizes = [fields["KeyDim"], fields["ValueDim"], fields["KeyDim"], len(taps)]
        keys, values, queries, positions = inputs.unflatten(2, (fields["NumHeads"], -1)).split(sizes, 3)
        scores = torch.stack([(queries[own] * keys[tap]).sum(3) for tap in taps], 3)
        shares = torch.add(positions[own], scores, alpha=fields["KeyScale"]).softmax(3).to(values.dtype)
        outputs = shares[..., :1] * values[taps[0]]
        for number, tap in enumerate(taps[1:], 1):
            outputs = outputs + shares[..., number, None] * values[tap]
        return (torch.cat([outputs, shares], 3) if fields["OutputContext"] else outputs).flatten(2)


class Relu(Layer):
    """Its self-repair pushes up each unit that is nearly always off, and down each that is always on."""

    sums: Tensor

    def __init__(self, fields: Fields, shape: Shape) -> None:
        super().__init__(fields, shape)
        self.register_buffer("sums", torch.zeros(3, shape.inputs))
        """Over this job's frames: of 1, of the output, and of its slope."""

    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        if not self.training:
            return inputs.relu()
        outputs: Tensor = _RepairedRelu.apply(inputs, self)
        sample = outputs.detach()[::_SAMPLED_FRAME_STEP].float().flatten(0, 1)
        self.sums[0] += len(sample)
        self.sums[1:] += torch.stack([sample.sum(0), sample.sign().sum(0)])
        return outputs

    def repair(self) -> Tensor | None:
        """What to add to the derivative, on average."""
        fields = self.fields
        if not (scale := fields.get("SelfRepairScale")):
            return None
        on = (self.sums[2] / self.sums[0]).view(-1, fields.get("BlockDim", fields["Dim"]))
        share = on.mean(0).repeat(len(on))
        low, high = fields.get("SelfRepairLowerThreshold", 0.05), fields.get("SelfRepairUpperThreshold", 0.95)
        push: Tensor = (share <= low) * scale - (share > high) * scale
        return push


class _RepairedRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Relu) -> Tensor:
        context.layer = layer
        context.save_for_backward(outputs := inputs.relu())
        return outputs

    @staticmethod
    def backward(context: Any, derivative: Tensor) -> tuple[Tensor, None]:
        passed = torch.ops.aten.threshold_backward(derivative, *context.saved_tensors, 0)
        if (push := context.layer.repair()) is not None:
            some = passed[::_SAMPLED_FRAME_STEP]
            some.add_(push.to(passed.dtype), alpha=len(passed) / len(some))
        return passed, None


class BatchNorm(Layer):
    sums: Tensor
    target: Tensor
    decay = 0.8
    """Of the statistics after each minibatch, as nnet3-chain-train's --batchnorm-stats-scale."""

    def __init__(self, fields: Fields, shape: Shape) -> None:
        super().__init__(fields, shape)
        self.register_buffer("sums", torch.zeros(3, fields["BlockDim"]))
        """Over recent frames: of 1, of the input, and of its square."""
        self.register_buffer(
            "target", torch.full((fields["BlockDim"],), fields["TargetRms"]), persistent=False
        )
        self.frozen: bool = fields.get("TestMode", False)

    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        epsilon, block = self.fields["Epsilon"], self.fields["BlockDim"]
        if self.frozen or not self.training:
            # Before any training there are no statistics. Kaldi then makes up random ones.
            mean, square = self.sums[1:] / self.sums[0].clamp(min=1e-10)
            variance = torch.where(self.sums[0] > 0, (square - mean * mean).clamp(min=0), 1.0)
            scale = self.target * (variance + epsilon).rsqrt()
            scaled = torch.addcmul(-mean * scale, inputs.unflatten(2, (-1, block)), scale)
            return scaled.flatten(2).to(inputs.dtype)
        rows = inputs.reshape(-1, block)
        outputs, mean, inverse = torch.native_batch_norm(
            rows, self.target, None, None, None, True, 0, epsilon
        )
        with torch.no_grad():
            means = torch.stack([torch.ones_like(mean), mean, inverse**-2 - epsilon + mean * mean])
            self.sums.add_(means, alpha=len(rows)).mul_(self.decay)
        return outputs.view(inputs.shape)


class Mask(Layer):
    """GeneralDropout: one for all the frames of a chunk. It is SpecAugment's mask of frequencies too."""

    proportion: Tensor

    def __init__(self, fields: Fields, shape: Shape) -> None:
        super().__init__(fields, shape)
        # A tensor, so that one CUDA graph serves a whole schedule.
        self.register_buffer("proportion", torch.tensor(fields["DropoutProportion"]), persistent=False)

    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        block, share = self.fields["BlockDim"], self.proportion
        bands = self.fields.get("SpecAugmentMaxProportion")
        if not noise or (not bands and share.is_cpu and share == 0):
            return inputs
        if bands:
            mask = self._bands(noise, int(block * bands + 0.5))
        elif self.fields.get("Continuous"):
            mask = 1 + (4 * noise.uniform(block) - 2) * share
        else:
            mask = (noise.uniform(block) >= share) / (1 - share)
        return inputs * mask.repeat(1, self.shape.inputs // block).to(inputs.dtype)

    def _bands(self, noise: Noise, widest: int) -> Tensor:
        """One band, which may wrap around. Each further region swaps two quarters, and so may split it."""
        bins, regions = self.fields["BlockDim"], self.fields.get("SpecAugmentMaxRegions", 1)
        draws = noise.uniform(1 + regions)
        width, starts = (draws[:, :1] * (widest + 1)).long(), (draws[:, 1:, None] * bins).long().unbind(1)
        places, half = torch.arange(bins, device=draws.device), bins // 2
        for start in starts[1:]:
            past = (places - start) % bins
            swapped = (past < half // 2) | ((past <= half) & (half - past < half // 2))
            places = torch.where(swapped, start + half - past, places)
        return torch.ge((places - starts[0]) % bins, width)


class TimeMask(Layer):
    """SpecAugment's: runs of frames are zeroed and kept by turns."""

    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        share, zeroed = self.fields["ZeroedProportion"], self.fields["TimeMaskMaxFrames"]
        if not noise or not share:
            return inputs
        kept, frames = max(1, int(zeroed * (1 - share) / share)), len(inputs)
        pairs = 4 + 4 * frames // (kept + zeroed)
        draws = noise.uniform(1 + 2 * pairs)
        runs = torch.stack([draws[:, 1::2] * kept, draws[:, 2::2] * zeroed], 2).flatten(1).floor_() + 1
        # As in Kaldi, most chunks begin with a zeroed run.
        runs[:, 0] *= draws[:, 0] < share
        ended = runs.cumsum(1) <= torch.arange(frames, device=draws.device)[:, None, None]
        return inputs * (ended.sum(2, keepdim=True) % 2 == 0)


class Permute(Layer):
    columns: Tensor

    def __init__(self, fields: Fields, shape: Shape) -> None:
        super().__init__(fields, shape)
        self.register_buffer("columns", torch.tensor(fields["ColumnMap"]), persistent=False)

    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        return inputs.index_select(2, self.columns)


class LogSoftmax(Layer):
    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        return inputs.log_softmax(2, torch.float32)


class NoOp(Layer):
    def forward(self, inputs: Tensor, taps: Sequence[slice], noise: Noise | None) -> Tensor:
        scale = self.fields.get("BackpropScale", 1)
        return inputs if scale == 1 else torch.add(inputs.detach(), inputs - inputs.detach(), alpha=scale)


LAYERS: dict[str, type[Layer]] = {
    **dict.fromkeys(["Tdnn", "NaturalGradientAffine", "Affine", "Linear"], Affine),
    "FixedAffine": FixedAffine,
    "TimeHeightConvolution": Convolution,
    "RestrictedAttention": Attention,
    "RectifiedLinear": Relu,
    "BatchNorm": BatchNorm,
    "GeneralDropout": Mask,
    "SpecAugmentTimeMask": TimeMask,
    "Permute": Permute,
    "LogSoftmax": LogSoftmax,
    "NoOp": NoOp,
}
