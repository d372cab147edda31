"""The options that a worker is told."""

from typing import Any

from orchestrator.options import Options, names_in


def network_options(options: Options) -> dict[str, Any]:
    """They begin a model's description."""
    return options.model_dump(
        include={*names_in("network")} - options.unused() | {"frame_subsampling_factor"}
    )


def job_settings(options: Options) -> dict[str, Any]:
    return options.model_dump(include={*names_in("train"), "compile", "fast_paths"})
