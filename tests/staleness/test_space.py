"""What cannot fit on the disk is refused before training."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.cli.forecast import Forecast
from orchestrator.decode import posteriors
from orchestrator.errors import KorchError
from orchestrator.recipe.resolve import resolve_options


@contextmanager
def refused(message, free):
    with (
        mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=free)),
        pytest.raises(KorchError, match=message),
    ):
        yield


def forecast(project):
    return Forecast(resolve_options(project.options), 1, 0)


def test_the_estimate_is_near_what_decoding_stores_and_follows_its_bound(trained, monkeypatch):
    stored = sum(path.stat().st_size for path in trained.exp.glob("decode_*/shards/posteriors.*"))
    assert forecast(trained).disk(None)["decoding"] == pytest.approx(stored, rel=0.1)
    monkeypatch.setattr(posteriors, "MOST_BYTES", 1000)
    assert forecast(trained).disk(None)["decoding"] == 2000


def test_features_and_checkpoints_must_leave_room_for_decoding(fresh):
    planned = forecast(fresh)
    sizes = planned.disk(None)
    with refused("the features need .* with decoding", sum(sizes.values()) - 1):
        fresh.run_here()
    assert not (fresh.exp / "features").exists()

    with refused("the checkpoints need .* with decoding", sum(sizes.values())):
        fresh.run_here()
    models = planned.plan.most_models_on_disk(fresh.options["preserve_model_interval"]) - 1
    with refused("with decoding", models * (fresh.exp / "train/0.safetensors").stat().st_size + 1):
        fresh.run_here()
    assert not fresh.records()


def test_decoding_again_counts_the_space_that_it_frees(trained):
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=0)):
        assert "forward.test" in trained.run_here(stage="decode")
