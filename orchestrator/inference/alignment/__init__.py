"""Forced alignment: where the words of a known transcript are said, and how well they fit."""
