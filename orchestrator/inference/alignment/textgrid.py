"""An alignment as a TextGrid, in Praat's long text format."""

from collections.abc import Iterable, Iterator

from orchestrator.inference.alignment.result import Alignment

_Interval = tuple[str, float, float]
# Praat refuses a grid with no duration.
_LEAST_SECONDS = 0.001


def format_textgrid(alignment: Alignment) -> str:
    """With the tiers `words` and `phones`. Words that were not found are left out."""
    seconds = max(round(alignment.seconds, 3), _LEAST_SECONDS)
    words = [word[:3] for word in alignment.words]
    tiers: dict[str, Iterable[_Interval]] = {"words": words, "phones": alignment.phones}
    span = ["xmin = 0", f"xmax = {seconds:.3f}"]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *span]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, (name, labelled) in enumerate(tiers.items(), 1):
        intervals = list(_without_gaps(labelled, seconds))
        fields = ['class = "IntervalTier"', f'name = "{name}"', *span, f"intervals: size = {len(intervals)}"]
        lines += [f"    item [{number}]:", *(f"        {field}" for field in fields)]
        for place, (text, start, end) in enumerate(intervals, 1):
            escaped = text.replace('"', '""')
            fields = [f"xmin = {start:.3f}", f"xmax = {end:.3f}", f'text = "{escaped}"']
            lines += [f"        intervals [{place}]:", *(f"            {field}" for field in fields)]
    return "".join(f"{line} \n" if "=" in line else f"{line}\n" for line in lines)


def _without_gaps(labelled: Iterable[_Interval], seconds: float) -> Iterator[_Interval]:
    now = 0.0
    for text, first, last in labelled:
        start, end = max(round(first, 3), now), min(round(last, 3), seconds)
        if start < end:
            if now < start:
                yield "", now, start
            yield text, start, end
            now = end
    if now < seconds:
        yield "", now, seconds
