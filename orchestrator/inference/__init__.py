"""Using a trained model. These names are public; docs/using.md describes them."""

from orchestrator.inference.model import export_model
from orchestrator.inference.transcriber import Transcriber
from orchestrator.inference.transcript import TimedWord, Transcript
from orchestrator.inference.writers import format_transcript

__all__ = ["TimedWord", "Transcriber", "Transcript", "export_model", "format_transcript"]
