"""Into how many jobs a set's search is cut. No result depends on it, so a rough duration will do."""

import math
from collections.abc import Sequence

from orchestrator.corpus.utterance import Utterance
from orchestrator.experiment.paths import DEV
from orchestrator.options import Options

# An hour gives 72 shards.
_SECONDS_PER_SHARD = 50
_MOST_SHARDS = 128
_SAMPLED_UTTERANCES = 30


def search_shards(options: Options, name: str, utterances: Sequence[Utterance], cores: int | None) -> int:
    """Each shard starts a process and loads the graph, so there are no more than `cores`, if known."""
    if options.nj or cores == 1:
        return min(options.nj or 1, len(utterances))
    # Imported late, since they need numpy.
    from orchestrator.corpus.audio import estimate_total_seconds
    from orchestrator.decode.sweep import grid

    seconds = estimate_total_seconds(utterances, _SAMPLED_UTTERANCES)
    searches = len(grid(options)) if name == DEV else 1
    worthwhile = max(math.ceil(seconds * searches / _SECONDS_PER_SHARD), 1)
    return min(worthwhile, len(utterances), cores or _MOST_SHARDS)
