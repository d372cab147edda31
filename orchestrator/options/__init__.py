"""Every option, once: its type, default, meaning, and the first stage that it changes.

Those of every run are in `core`. The others stand beside the parts that have them.
"""

from orchestrator.options.core import Options, check_options, default_of, names_in, option_fields
from orchestrator.options.messages import show
from orchestrator.options.section import STAGES, Part, Section, Stage, option, unused_by

__all__ = [
    "STAGES",
    "Options",
    "Part",
    "Section",
    "Stage",
    "check_options",
    "default_of",
    "names_in",
    "option",
    "option_fields",
    "show",
    "unused_by",
]
