"""The real sherpa-onnx on an exported folder, called as docs/reference/exports.md shows."""

from sherpa_onnx.lib._sherpa_onnx import OfflineRecognizer, OfflineRecognizerConfig


def load(folder, max_active=7000):
    """Gives a function from samples between -1 and 1, and their rate, to a text."""
    config = OfflineRecognizerConfig()
    config.model_config.omnilingual.model = f"{folder}/model.onnx"
    config.model_config.tokens = f"{folder}/tokens.txt"
    config.model_config.num_threads = 1
    config.ctc_fst_decoder_config.graph = f"{folder}/graph.fst"
    config.ctc_fst_decoder_config.max_active = max_active
    recognizer = OfflineRecognizer(config)

    def hear(samples, rate):
        stream = recognizer.create_stream()
        stream.accept_waveform(rate, samples)
        recognizer.decode_stream(stream)
        return stream.result.text

    return hear
