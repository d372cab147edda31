"""The encoders of transformers, on minibatches whose padding must change nothing.

Their own `forward` will not do. Whisper's takes only 30 s and no mask, and wav2vec 2.0's group norm counts
the padding in. Each class here maps features [utterance, 2 * output frame, dim] to [utterance, output frame,
width], and has the submodules under the library's names.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from orchestrator.errors import InputError
from orchestrator.networks.pretrained.source import SAMPLES_IN_AN_OUTPUT, Encoder
from orchestrator.runtime.compiling import TURN

# Finite in 16 bits too.
_UNSEEN = -3e4

# The library's WavLM causes it whenever there is a mask.
warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")


class Whisper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.conv1, self.conv2, self.embed_positions = model.conv1, model.conv2, model.embed_positions
        self.layers, self.layer_norm = model.layers, model.layer_norm
        self.most_frames: int = model.max_source_positions

    def forward(self, features: Tensor, spoken: Tensor) -> Tensor:
        """`spoken` is [utterance, output frame], and false in the padding."""
        hidden = functional.gelu(self.conv2(functional.gelu(self.conv1(features.mT)))).mT.contiguous()
        hidden = hidden + self.embed_positions(torch.arange(hidden.shape[1], device=hidden.device))
        mask = _attention_mask(spoken, hidden)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        normalised: Tensor = self.layer_norm(hidden)
        return normalised


class Wav2Vec2(nn.Module):
    # Attention's cost grows with the square of the length, and none of them has heard more than this.
    most_frames = 1500

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.conv_layers, self.projection = model.feature_extractor.conv_layers, model.feature_projection
        self.pos_conv_embed, self.layer_norm = model.encoder.pos_conv_embed, model.encoder.layer_norm
        self.layers = model.encoder.layers
        # Under `no_grad` this would leave a buffer in `state_dict`, and not a parameter.
        with torch.enable_grad():
            parametrize.remove_parametrizations(self.pos_conv_embed.conv, "weight")
        config = model.config
        self._norm_comes_last, self._is_wavlm = config.do_stable_layer_norm, config.model_type == "wavlm"
        reach = 1
        for kernel, stride in reversed(list(zip(config.conv_kernel, config.conv_stride, strict=True))):
            reach = (reach - 1) * stride + kernel
        self._overhang = reach - SAMPLES_IN_AN_OUTPUT

    def forward(self, features: Tensor, spoken: Tensor) -> Tensor:
        hidden = functional.pad(features.flatten(1), (0, self._overhang))[:, None]
        for layer in self.conv_layers:
            if isinstance(getattr(layer, "layer_norm", None), nn.GroupNorm):
                hidden = _group_norm_layer(
                    layer, hidden, spoken.sum(1) * SAMPLES_IN_AN_OUTPUT + self._overhang
                )
            else:
                hidden = layer(hidden)
        projected = self.projection(hidden.mT)
        hidden = (projected[0] if isinstance(projected, tuple) else projected) * spoken[:, :, None]
        hidden = hidden + self.pos_conv_embed(hidden)
        hidden = hidden if self._norm_comes_last else self.layer_norm(hidden)
        mask, bias = _attention_mask(spoken, hidden), None
        for layer in self.layers:
            if self._is_wavlm:
                hidden, bias = layer(hidden, attention_mask=spoken, position_bias=bias)
            else:
                hidden = layer(hidden, attention_mask=mask)
        normalised: Tensor = self.layer_norm(hidden) if self._norm_comes_last else hidden
        return normalised


def _group_norm_layer(layer: Any, samples: Tensor, lengths: Tensor) -> Tensor:
    """Each channel is normalised over the utterance's own time."""
    hidden, norm = layer.conv(samples).float(), layer.layer_norm
    ends = (
        torch.arange(hidden.shape[2], device=hidden.device) * layer.conv.stride[0] + layer.conv.kernel_size[0]
    )
    within = (ends <= lengths[:, None])[:, None]
    count = within.sum(2, keepdim=True)
    hidden = (hidden - (hidden * within).sum(2, keepdim=True) / count) * within
    scale = norm.weight[:, None] * (hidden.square().sum(2, keepdim=True) / count + norm.eps).rsqrt()
    activated: Tensor = layer.activation(torch.addcmul(norm.bias[:, None], hidden, scale))
    return activated


def _attention_mask(spoken: Tensor, hidden: Tensor) -> Tensor:
    return ((~spoken) * _UNSEEN).to(hidden.dtype)[:, None, None]


def build_encoder(encoder: Encoder, weights: Path | None) -> Whisper | Wav2Vec2:
    """With random weights, or with those in the folder of this file."""
    is_whisper = encoder.architecture == "whisper"
    # Without masking, wav2vec 2.0 lacks the vector for masked frames, as some of its checkpoints do.
    config = transformers.AutoConfig.for_model(encoder.architecture, **encoder.config, mask_time_prob=0.0)
    kind: Any = transformers.MODEL_MAPPING[type(config)]
    if is_whisper:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        kind = WhisperEncoder
    settings = {"dtype": torch.float32, "attn_implementation": "sdpa" if kind._supports_sdpa else "eager"}
    # Loading patches torch for all threads.
    with TURN:
        model = _load(kind, config, weights, settings) if weights else kind._from_config(config, **settings)
    return Whisper(model) if is_whisper else Wav2Vec2(model)


def _load(kind: Any, config: Any, weights: Path, settings: dict[str, Any]) -> Any:
    advice = "Save or download the model again."
    try:
        with _quietly():
            model, report = kind.from_pretrained(
                weights.parent,
                config=config,
                key_mapping={r"^(model\.)?encoder\.": ""} if config.model_type == "whisper" else None,
                local_files_only=True,
                # Of a pickle, this takes tensors and refuses all else.
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **settings,
            )
    except MemoryError:
        raise
    except Exception as error:
        problem = f"it cannot be read as plain tensors ({type(error).__name__})"
        raise InputError(weights, None, f"{problem}. {advice}") from None
    # The library would leave these random.
    if unfit := sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]):
        raise InputError(weights, None, f"it has no {unfit[0]} that fits its config.json. {advice}")
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """The library would draw a bar, and list all the weights of the decoder or the head as unexpected."""
    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
