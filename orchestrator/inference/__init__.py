"""Using a trained model. These three names are public; docs/using.md describes them."""

from orchestrator.inference.model import export_model
from orchestrator.inference.transcriber import Transcriber, Transcript

__all__ = ["Transcriber", "Transcript", "export_model"]
