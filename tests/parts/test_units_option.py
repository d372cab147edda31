from pathlib import Path

import pytest

from orchestrator.errors import KorchError
from orchestrator.recipe.resolve import read_inputs, resolve_options


def test_units_override_a_recipes_lexicon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = [read_inputs(resolve_options({"units": units})).spelling for units in (None, "characters")]
    assert [(each.units, bool(each.path)) for each in chosen] == [("phones", True), ("characters", False)]


def test_naming_the_units_that_an_experiment_has_redoes_nothing(project):
    project.run_here(target="egs")
    assert project.run_here(target="egs", units="phones") == []
    assert "egs.all" in project.run_here(target="egs", units="characters", lexicon=None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"units": "phones"}, "units=phones needs pronunciations. Add lexicon=FILE"),
        ({"units": "characters", "lexicon": "x"}, "lexicon=x has no meaning with units=characters"),
        ({"units": "words"}, "it should be 'characters', 'phones' or 'bpe'"),
        ({"units": "phones", "objective": "ce"}, "units=phones has no meaning with objective=ce"),
    ],
)
def test_units_that_do_not_fit_are_refused(given, message, tmp_path):
    train = Path(__file__).parents[2] / "recipes/digits/data/train"
    with pytest.raises(KorchError, match=message):
        read_inputs(resolve_options({"train": train, "exp": tmp_path / "exp", **given}))
