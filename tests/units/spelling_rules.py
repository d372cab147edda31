"""A made-up language whose spelling follows rules, some of which need a letter's neighbours."""

import random
import re

RULES = {
    "CH": "CH",
    "C(?=[EI])": "S",
    "C": "K",
    "X": "K S",
    "E$": "",
    "A(?=.E$)": "EY1",
    "A": "AE1",
    "E": "EH0",
    "I": "IH2",
    "O": "AO1",
    "U": "UW1",
}


def pronounce(word):
    pattern = "|".join(f"({letters})" for letters in RULES) + "|."
    sounds = list(RULES.values())
    parts = (sounds[each.lastindex - 1] if each.lastindex else each[0] for each in re.finditer(pattern, word))
    return tuple(" ".join(parts).split())


def make_up(count, seed=0):
    chance, words = random.Random(seed), {}
    while len(words) < count:
        syllables = (
            chance.choice([*"CFGHNRSTVWXZ", "CH"]) + chance.choice("AEIOU")
            for _ in range(chance.randint(2, 4))
        )
        word = "".join(syllables)
        words[word] = pronounce(word)
    return words


def as_lines(entries):
    return "".join(f"{word} {' '.join(phones)}\n" for word, phones in entries.items())
