"""Tiny encoders with random weights, saved as the published ones are."""

import torch
import transformers

_WAV2VEC2 = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_dim": [4] * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_LARGE = {**_WAV2VEC2, "feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
_WHISPER = {
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
    **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
    "d_model": 16,
    "vocab_size": 4,
    "max_source_positions": 60,
}
KINDS = {
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
    "whisper-v3": ("WhisperModel", {**_WHISPER, "num_mel_bins": 128}),
    "wav2vec2": ("Wav2Vec2Model", _WAV2VEC2),
    "xls-r": ("Wav2Vec2ForPreTraining", _LARGE),
    "mms": ("Wav2Vec2ForCTC", {**_LARGE, "adapter_attn_dim": 4}),
    "hubert": ("HubertModel", {**_WAV2VEC2, "feat_proj_layer_norm": False}),
    "wavlm": ("WavLMModel", _WAV2VEC2),
    "wavlm-large": ("WavLMForCTC", _LARGE),
}


def save_encoder(kind, folder, seed=0, **saving):
    """Returns the library's model."""
    name, config = KINDS[kind]
    build = getattr(transformers, name)
    torch.manual_seed(seed)
    model = build(build.config_class(**config)).eval()
    # The library's own first weights are so small that a wrong mask would hardly show.
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.2)
    model.save_pretrained(folder, **saving)
    if "whisper" not in kind:
        transformers.Wav2Vec2FeatureExtractor(do_normalize=kind != "wavlm").save_pretrained(folder)
    return model
