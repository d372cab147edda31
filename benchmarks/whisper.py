"""The WER of a finished experiment, beside that of Whisper with no training, on the same clips.

.venv/bin/python -m benchmarks.whisper EXP LANGUAGE [SET] [MODEL]

Whisper decodes greedily, and its text is normalised as the experiment's transcripts were.
"""

from pathlib import Path

from benchmarks.harness import Comparison, Lacking, run_benchmark
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.table import read_table
from orchestrator.corpus.text import TextForm
from orchestrator.experiment.paths import Experiment
from orchestrator.scoring.alignment import format_rate, score
from orchestrator.stages.run_plan import RunPlan

RATE = 16_000
# Whisper can repeat itself to its limit of 448 tokens, which would swamp its other errors.
MOST_TOKENS_IN_A_SECOND = 15


def main(
    exp: str = "", language: str = "en", name: str = "test", model: str = "openai/whisper-tiny"
) -> Comparison:
    experiment = Experiment(Path(exp))
    if not (exp and experiment.wer(name).exists()):
        raise Lacking(f"needs an experiment that has scored its {name} set")
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(model)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(model)
    options, utterances = RunPlan.read(experiment).options, read_data_dir(experiment.data(name))
    references = {each.id: each.words for each in utterances}
    form = TextForm.of(list(references.values()), options.text_case, options.punctuation)
    transformers.logging.set_verbosity_error()
    theirs = {}
    for each in utterances:
        samples = AudioReader().read(each).resampled(RATE) / 32768
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        most = min(440, MOST_TOKENS_IN_A_SECOND * (1 + len(samples) // RATE))
        tokens = whisper.generate(features, language=language, task="transcribe", max_new_tokens=most)
        theirs[each.id] = form.words(processor.decode(tokens[0], skip_special_tokens=True))
        print(each.id, *theirs[each.id])
    ours = read_table(experiment.wer(name).with_name("hyp.txt"), str.split)
    counts = {"korch": score(references, ours), model: score(references, theirs)}
    details = {who: format_rate(each) for who, each in counts.items()}
    return Comparison("WER", {who: [each.wer] for who, each in counts.items()}, False, details=details)


if __name__ == "__main__":
    run_benchmark(main)
