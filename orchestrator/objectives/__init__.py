"""What training maximises, and all that follows from that choice."""

from orchestrator.options import Options, Part


class Objective(Part):
    """The driver's side."""

    def decodes(self, options: Options) -> bool:
        return True
