"""A Conformer (Gulati et al., 2020), with rotary positions and attention to nearby frames only.

It has layer norms in place of batch norm, so an utterance's output depends on nothing else in its minibatch,
and a mean of models needs no statistics. Each branch normalises its own input, and a block ends in no norm.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.networks.base import Dropout, PlainNetwork, output_dim
from orchestrator.networks.layers import FrameFilters, InputLayer, speech_mask

# It is finite, in 16 bits too, so that a frame of padding with nothing to attend to gives no NaN.
_UNSEEN = -1e4
_ROTARY_BASE = 1000.0


class _Frames(NamedTuple):
    """What all the layers of a pass share. Attention works on chunks of `attention_context` frames."""

    speech: Tensor
    """[utterance, frame, 1]"""
    mask: Tensor
    """[chunk, 1, query, key]. The keys are those of the chunk and its two neighbours."""
    turns: Tensor
    """[cosine or sine, key, head dim]"""


class Conformer(PlainNetwork):
    runs_in_16_bits = True

    band: Tensor
    turns: Tensor

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        width, heads = description["hidden_dim"], description["num_heads"]
        inner, self.reach = width * description["feedforward_factor"], description["attention_context"]
        self.input = InputLayer(description)
        self.layers = nn.ModuleList(
            layer
            for _ in range(description["num_hidden_layers"])
            for layer in (
                _FeedForward(width, inner),
                _Attention(width, heads, self.reach),
                _Convolution(width, description["kernel_size"]),
                _FeedForward(width, inner),
            )
        )
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, output_dim(description))

        keys, pairs = torch.arange(3 * self.reach), width // heads // 2
        is_far = (keys[self.reach : -self.reach, None] - keys).abs() > self.reach
        self.register_buffer("band", is_far * _UNSEEN, persistent=False)
        # Only differences of position matter, so every chunk has the same angles.
        angles = keys[:, None] * _ROTARY_BASE ** (-torch.arange(pairs) / pairs)
        turns = torch.cat([angles.cos(), angles.cos()], 1), torch.cat([-angles.sin(), angles.sin()], 1)
        self.register_buffer("turns", torch.stack(turns), persistent=False)

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None = None) -> Tensor:
        hidden = self.input(features * self.input_scale)
        speech = speech_mask(hidden, output_frames)
        is_padding = 1 - _with_neighbours(_chunks(speech, self.reach)).transpose(1, 2)
        mask = (self.band + is_padding * _UNSEEN).unsqueeze(1)
        frames = _Frames(speech, mask.to(hidden.dtype), self.turns.to(hidden.dtype))
        for layer in self.layers:
            change = layer(hidden, frames)
            hidden = hidden + (dropout(change) if dropout else change)
        logits: Tensor = self.output(self.norm(hidden))
        return logits


class _FeedForward(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm, self.widen, self.narrow = (
            nn.LayerNorm(width),
            nn.Linear(width, inner),
            nn.Linear(inner, width),
        )

    def forward(self, hidden: Tensor, _frames: _Frames) -> Tensor:
        change: Tensor = self.narrow(functional.silu(self.widen(self.norm(hidden))))
        return change * 0.5


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, reach: int) -> None:
        super().__init__()
        self.heads, self.reach = heads, reach
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.join = nn.Linear(width, width)

    def forward(self, hidden: Tensor, frames: _Frames) -> Tensor:
        utterances, length, width = hidden.shape
        queries, keys, values = _chunks(self.project(self.norm(hidden)), self.reach).chunk(3, 3)
        queries, keys, values = (
            each.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for each in (queries.flatten(0, 1), _with_neighbours(keys), _with_neighbours(values))
        )
        queries = _turned(queries, frames.turns[:, self.reach : -self.reach] * (width // self.heads) ** -0.5)
        # On a CPU, scaled_dot_product_attention takes two to four times as long for such small chunks.
        heard = (queries @ _turned(keys, frames.turns).mT + frames.mask).softmax(3) @ values
        change: Tensor = self.join(heard.transpose(1, 2).reshape(utterances, -1, width)[:, :length])
        return change


class _Convolution(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.norm, self.gated = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.nearby = FrameFilters(width, size)
        self.inner_norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, hidden: Tensor, frames: _Frames) -> Tensor:
        gated = functional.glu(self.gated(self.norm(hidden))) * frames.speech
        change: Tensor = self.mix(functional.silu(self.inner_norm(self.nearby(gated))))
        return change


def _chunks(hidden: Tensor, size: int) -> Tensor:
    """[utterance, chunk, frame, dim], filled up with zeros."""
    count = (hidden.shape[1] + size - 1) // size
    padded = functional.pad(hidden, (0, 0, 0, count * size - hidden.shape[1]))
    return torch.unflatten(padded, 1, (count, size))


def _with_neighbours(chunks: Tensor) -> Tensor:
    """[chunk of any utterance, frame, dim], each between the chunk before and the chunk after."""
    padded = functional.pad(chunks, (0, 0, 0, 0, 1, 1))
    return torch.cat([padded[:, :-2], chunks, padded[:, 2:]], 2).flatten(0, 1)


def _turned(heads: Tensor, turns: Tensor) -> Tensor:
    """Rotates the pairs that the two halves of a head make (Su et al., 2021)."""
    return torch.addcmul(heads * turns[0], heads.roll(heads.shape[3] // 2, 3), turns[1])
