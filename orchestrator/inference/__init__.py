"""Using a trained model. These names are public, and the manual describes them."""

from orchestrator.inference.alignment.aligner import Aligner
from orchestrator.inference.alignment.result import Alignment
from orchestrator.inference.alignment.segments import write_segments
from orchestrator.inference.alignment.textgrid import format_textgrid
from orchestrator.inference.export import export_model
from orchestrator.inference.transcriber import Transcriber
from orchestrator.inference.transcript import TimedWord, Transcript
from orchestrator.inference.writers import format_transcript

__all__ = [
    "Aligner",
    "Alignment",
    "TimedWord",
    "Transcriber",
    "Transcript",
    "export_model",
    "format_textgrid",
    "format_transcript",
    "write_segments",
]
