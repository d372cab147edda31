"""A command line that has been through a web page, or a log that dropped its quotes."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence

from orchestrator.errors import KorchError

_CURLY = tuple("\u2018\u2019\u201c\u201d\u201e")
_ODD_SPACE = re.compile("[\u00a0\u202f]")
_LONG_DASH = re.compile("^[\u2013\u2014](?=[a-z])")


def repair(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words that were meant, and each mistake. What can be read in two ways is left as it is."""
    mistakes: list[str] = []
    words, meant = deque(_plain_words(arguments, mistakes)), []
    while words:
        meant.append(flag := words.popleft())
        if not (re.fullmatch(r"--[\w-]+", flag) and words):
            continue
        # Only the likes of --egs-opts and --parallel-opts hold options themselves.
        if words[0].startswith("--") and not flag.endswith("opts"):
            if not flag.endswith("dir"):
                raise KorchError(f"{flag} lacks its value. Write it as {flag} VALUE.")
            mistakes.append(f"{flag} has no value, so it is left unset")
            meant.append("")
            continue
        value = [words.popleft()]
        while words and (value[-1] in ("-l", "--gpu") or re.match(r"layer[0-9]+/-?[0-9]", words[0])):
            value.append(words.popleft())
        meant.append(" ".join(value))
        if len(value) > 1:
            mistakes.append(f"{flag} {meant[-1]} lacks the quotes around its value")
    return meant, list(dict.fromkeys(mistakes))


def _plain_words(arguments: Sequence[str], mistakes: list[str]) -> Iterator[str]:
    words = deque[str]()
    for word in arguments:
        parts = _ODD_SPACE.split(word)
        # A path may really hold one.
        if len(parts) > 1 and not (all(parts) and any(map(os.path.isdir, (word, os.path.dirname(word))))):
            mistakes.append("a no-break space stands for a space")
            words.extend(filter(None, parts))
        else:
            words.append(word)
    while words:
        word = words.popleft()
        if word.startswith(_CURLY):
            mistakes.append("curly quotes stand for straight ones")
            while not word[1:].endswith(_CURLY):
                if not words:
                    raise KorchError(
                        f"the curly quote in {word.split()[0]} is not closed. Type straight quotes."
                    )
                word += f" {words.popleft()}"
            word = word[1:-1]
        elif _LONG_DASH.match(word):
            mistakes.append("a long dash stands for --")
            word = f"--{word[1:]}"
        yield word
