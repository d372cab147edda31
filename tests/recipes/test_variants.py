from pathlib import Path

import pytest

from orchestrator.errors import KorchError
from orchestrator.recipe.resolve import read_inputs, resolve_options


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**configs):
        for name, text in configs.items():
            Path("recipes", name).mkdir(parents=True)
            Path("recipes", name, "config.yaml").write_text(text)

    return write


def test_a_variant_has_its_bases_options_and_corpus_and_an_experiment_of_its_own(recipes):
    recipes(wide="base: digits\nhidden_dim: 7\nseed: 1\nexp: mine", long="base: wide\nnum_epochs: 9\nseed: 2")
    options = resolve_options({"recipe": "long", "num_epochs": 3})
    changes = {"recipe": "long", "exp": Path("exp/long"), "hidden_dim": 7, "seed": 2, "num_epochs": 3}
    assert options.model_dump() == resolve_options({"recipe": "digits"}).model_dump() | changes
    assert len(read_inputs(options).sets["test"]) == 104


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("base: variant", "base/config.yaml: its base, variant, leads back to it"),
        ("base: nothing", "base/config.yaml: its base is nothing, and there is no recipes/nothing"),
        ("seed: x", "base/config.yaml: seed=x is not valid"),
    ],
)
def test_a_fault_names_the_file_that_has_it(recipes, base, message):
    recipes(variant="base: base", base=base)
    with pytest.raises(KorchError, match=message):
        resolve_options({"recipe": "variant"})


def test_another_objective_or_network_drops_the_recipes_options_for_its_own(tmp_path):
    given = {"recipe": "mini_librispeech", "exp": tmp_path / "exp"}
    ctc = resolve_options({**given, "objective": "ctc"})
    assert (ctc.model, ctc.hidden_dim, ctc.phone_lm_order) == ("gcnn", 224, 4)
    assert resolve_options({**given, "model": "tdnn"}).phone_lm_order == 3
    with pytest.raises(KorchError, match="phone_lm_order=2 has no meaning with objective=ctc"):
        resolve_options({**given, "objective": "ctc", "phone_lm_order": 2})
