import hashlib
import json
import shutil
import threading
from contextlib import chdir
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from orchestrator.cli.forecast import Forecast
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import Experiment
from orchestrator.features.config import FeatureConfig
from orchestrator.inference import Transcriber, export_model
from orchestrator.networks import build_network, network_options
from orchestrator.networks.pretrained import source
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from tests.needs import require
from tests.networks.encoders import KINDS, save_encoder
from tests.workflow.in_process import OwnPool
from tests.workflow.project import Project

RUN = {"objective": "ctc", "frozen_layers": 1, "frozen_start": 0.3, "num_epochs": 2, "samples_per_iter": 2000}


def options_for(model, **given):
    return resolve_options({"train": "none", "exp": "none", "model": f"hf:{model}", **given})


def network_of(model):
    options = options_for(model, objective="ctc", hidden_dim=8)
    config = FeatureConfig(options.feature_type)
    description = network_options(options) | {"feature_dim": config.dim, "units": list("abc")}
    return build_network(description).eval().requires_grad_(False), config


def sound(count):
    """Its level falls by 100 dB."""
    noise = np.random.default_rng(count).standard_normal(count) * np.geomspace(0.2, 2e-6, count)
    return (noise + 0.01).astype(np.float32)


def features_of(config, samples):
    return config.computer().compute(samples * 32768, "")


def assert_like_the_library(name, model, frames, tolerance):
    network, config = network_of(name)
    features = torch.from_numpy(features_of(config, sound(320 * frames)))[None]
    found = network.encoder(features, torch.ones(1, frames, dtype=torch.bool))
    with torch.no_grad():
        if "whisper" in config.kind:
            expected = model.base_model.encoder(features.mT)
        else:
            expected = model.base_model(torch.nn.functional.pad(features.flatten(1), (0, 80)))
    torch.testing.assert_close(found, expected.last_hidden_state, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("count", [170, 16000, 23456])
def test_the_front_ends_equal_the_librarys(count):
    samples = sound(count)[::-1]
    for kind, extractor in {
        "whisper": transformers.WhisperFeatureExtractor(chunk_length=2),
        "whisper128": transformers.WhisperFeatureExtractor(128, chunk_length=2),
        "wav2vec2": transformers.Wav2Vec2FeatureExtractor(),
        "wav2vec2_raw": transformers.Wav2Vec2FeatureExtractor(do_normalize=False),
    }.items():
        found = features_of(config := FeatureConfig(kind), samples)
        expected = extractor(samples, sampling_rate=16000)[extractor.model_input_names[0]][0].T
        assert found.shape == (count // 160, config.dim) and found.dtype == np.float32
        np.testing.assert_allclose(found.ravel(), expected.ravel()[: found.size], atol=2e-4)
        assert features_of(config, samples[:0]).shape == (0, config.dim)


@pytest.mark.parametrize("kind", KINDS)
def test_an_encoder_computes_as_the_library_does_whatever_the_padding(kind, tmp_path):
    assert_like_the_library(tmp_path, save_encoder(kind, tmp_path), 60, 1e-4)

    network, config = network_of(tmp_path)
    network.encoder.most_frames = 60
    alone = [torch.from_numpy(features_of(config, sound(160 * frames))) for frames in (1, 37, 113, 120, 301)]
    lengths = torch.tensor([-(-len(each) // 2) for each in alone])
    together = network.train()(torch.nn.utils.rnn.pad_sequence(alone, batch_first=True), lengths)
    for features, length, found in zip(alone, lengths, together, strict=True):
        torch.testing.assert_close(
            found[:length], network(features[None], length[None])[0], atol=2e-4, rtol=0
        )


def test_a_long_utterance_is_encoded_in_overlapping_windows(tmp_path):
    save_encoder("whisper", tmp_path)
    network, _ = network_of(tmp_path)
    features = torch.randn(1, 280, 80)
    expected = [
        network.encoder(features[:, 2 * start : 2 * end], torch.ones(1, end - start, dtype=torch.bool))[
            :, own
        ]
        for start, end, own in ((0, 60, slice(56)), (52, 112, slice(4, 56)), (104, 140, slice(4, None)))
    ]
    found = network._in_windows(features.unflatten(1, (-1, 2)), torch.tensor([140]))
    torch.testing.assert_close(found, torch.cat(expected, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_a_published_encoder_loads_by_name_and_then_needs_no_network(name, monkeypatch):
    try:
        revision = options_for(name).model_revision
    except KorchError as error:
        require(False, f"needs the model hub: {error}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert options_for(name, model_revision=revision).model_revision == revision
    model = transformers.AutoModel.from_pretrained(name, revision=revision)
    if "whisper" in name:
        model.config.max_source_positions = 25
        model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(
            model.encoder.embed_positions.weight[:25]
        )
    assert_like_the_library(name, model, 25, 2e-3)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in, whose only model is us/tiny. Its main branch is the last of `commits`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].split("/")
            commit = next((each for each in commits if each in parts), commits[-1])
            body = None
            if parts[1:5] == ["api", "models", "us", "tiny"]:
                files = [{"rfilename": each.name} for each in (tmp_path / commit).iterdir()]
                body = json.dumps({"id": "us/tiny", "siblings": files}).encode()
            elif parts[1:3] == ["us", "tiny"]:
                body = (tmp_path / commit / parts[-1]).read_bytes()
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", len(body or b""))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

    commits = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        download = huggingface_hub.hf_hub_download
        monkeypatch.setattr(
            huggingface_hub, "model_info", huggingface_hub.HfApi(address, token=False).model_info
        )
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda *names, **rest: download(*names, **rest, endpoint=address, token=False),
        )
        yield commits
        server.shutdown()


def test_a_resumed_run_keeps_its_revision_and_ends_with_the_same_bits(hub, project, tmp_path, monkeypatch):
    def publish(commit, seed):
        save_encoder("hubert", tmp_path / commit, seed, max_shard_size="10KB")
        hub.append(commit)

    publish("a" * 40, 0)
    project.options |= {**RUN, "model": "hf:us/tiny", "objective": "lfmmi"}
    project.run_here(target="combine", exp="exp/unbroken")
    project.run_here(exit_stage=1)
    publish("b" * 40, 1)
    assert options_for("us/tiny").model_revision == "b" * 40
    with pytest.raises(KorchError, match="the hub has no model us/tinny"):
        options_for("us/tinny")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KorchError, match="us/other has not been downloaded, and the hub cannot be reached"):
        options_for("us/other")
    assert "features.train" not in " ".join(project.run_here())
    assert f"model_revision: {'a' * 40}" in (project.exp / "config.yaml").read_text()
    unbroken = read_model(project.directory / "exp/unbroken/final.safetensors")
    assert read_model(project.exp / "final.safetensors").checksum == unbroken.checksum
    assert (project.exp / "decode_test/wer").exists()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("pretrained") / "project")
    save_encoder("whisper", project.directory / "encoder")
    project.options |= {**RUN, "model": "hf:encoder", "preserve_model_interval": 1, "wer_every": 2}
    project.run_here()
    return project


def test_checkpoints_lack_the_frozen_weights_and_the_rest_train_after_the_frozen_start(trained):
    checkpoints = Experiment(trained.exp).checkpoints
    first, second, last = (
        read_model(checkpoints.model(each)).tensors for each in (0, 1, checkpoints.kept()[-1])
    )
    of_encoder = [name for name in last if "encoder." in name]
    assert of_encoder and all("layers.1." in name for name in of_encoder)
    name = "encoder.layers.1.fc1.weight"
    published = load_file(trained.directory / "encoder/model.safetensors")[f"model.{name}"].numpy()
    assert (first[name] == published).all() and np.allclose(second[name], published, 0, 1e-7)
    assert 1e-4 < abs(last[name] - published).max() < 0.02
    assert abs(second["head.output.weight"] - first["head.output.weight"]).max() > 1e-3
    assert Experiment(trained.exp).best.exists()


def test_an_export_transcribes_and_fine_tunes_without_the_encoders_source(trained, tmp_path):
    project = trained.copy(tmp_path / "project")
    project.options = dict(trained.options)
    audio = sorted((project.directory / "data/audio").iterdir())[:2]
    own = Transcriber(project.exp)
    export_model(project.exp, export := tmp_path / "export", onnx=True)
    expected = list(own.files(audio, times=True))
    features = torch.randn(1, 250, 80)
    logits = own._network(features, torch.tensor([125]))

    source_folder = trained.directory / "encoder"
    hidden = source_folder.rename(tmp_path / "hidden")
    try:
        with pytest.raises(KorchError, match="frozen weights were here"):
            Transcriber(project.exp)
        with chdir(project.directory):
            Transcriber(project.exp)  # a copy of the folder has moved along
        shutil.rmtree(project.directory / "encoder")
        exported = Transcriber(export)
        assert list(exported.files(audio, times=True)) == expected
        assert torch.equal(exported._network(features, torch.tensor([125])), logits)
        project.run_here(model=None, init_model=export, num_epochs=0, exp="exp/again")
        again = Transcriber(project.directory / "exp/again")
        assert torch.equal(again._network(features, torch.tensor([125])), logits)
    finally:
        hidden.rename(source_folder)
    session = onnxruntime.InferenceSession(export / "model.onnx")
    (scores,) = session.run(None, {"features": features[0].numpy()})
    np.testing.assert_allclose(scores, logits[0].log_softmax(1).detach(), atol=1e-3)


def test_a_changed_folder_stops_a_resumed_run(trained, tmp_path):
    project = trained.copy(tmp_path / "project")
    project.options = dict(trained.options)
    assert project.run_here() == []
    save_encoder("whisper", project.directory / "encoder", seed=1)
    with pytest.raises(KorchError, match=r"encoder has changed: its revision was \w+"):
        project.run_here()


def test_the_encoders_defaults_win_over_those_fitted_for_other_networks(trained):
    with chdir(trained.directory):
        options = Run(resolve_options({"train": "data/train", "model": "hf:encoder"})).options
        greedy = Run(resolve_options({"train": "data/train", "model": "hf:encoder", "search": "greedy"}))
        longer = Run(resolve_options({"train": "data/train", "model": "hf:encoder", "num_epochs": 300}))
    assert greedy.options.objective == "ctc"
    assert longer.options.samples_per_iter > 5 * options.samples_per_iter
    assert (options.num_jobs_final, options.minibatch_size, options.frame_subsampling_factor) == (1, 8, 2)
    assert (options.objective, options.cmvn, options.feature_type) == ("lfmmi", "none", "whisper")
    assert options.initial_effective_lrate == 0.003 and options.num_epochs > 10


def test_a_plan_counts_only_the_weights_that_train(trained, monkeypatch):
    monkeypatch.setattr("orchestrator.cli.forecast.open_pool", lambda *_: OwnPool())
    with chdir(trained.directory):
        cost = Forecast(resolve_options({**trained.options, "exp": "exp/planned"}), 1, 0).measure()
    stored = read_model(Experiment(trained.exp).checkpoints.model(0)).tensors
    assert cost.model_bytes == sum(each.nbytes for each in stored.values()) and cost.seconds > 0


def test_ready_made_features_are_refused(trained, tmp_path):
    data = shutil.copytree(trained.directory / "data/test", tmp_path / "ready")
    shutil.copy(trained.exp / "features/test/feats.scp", data)
    with chdir(trained.directory):
        with pytest.raises(KorchError, match=r"the ready set has a feats\.scp"):
            Run(resolve_options({**trained.options, "test": data}))
        with pytest.raises(KorchError, match=r"ready has a feats\.scp"):
            Transcriber(trained.exp).data_dir(data)


def test_what_cannot_work_is_refused_with_the_options(tmp_path, monkeypatch):
    def refused(match, name=tmp_path, **given):
        with pytest.raises(KorchError, match=match):
            options_for(name, **given)

    refused("no such folder", tmp_path / "absent")
    refused("no such folder", "")
    refused("has no config.json")
    save_encoder("wav2vec2", tmp_path)
    refused("Set feature_type=wav2vec2", feature_type="fbank")
    refused("Set frequency_mask=0", frequency_mask=0.1)
    refused("Set perturbation=0", perturbation=1)
    refused("Set it to none", cmvn="speaker")
    refused("Set it to 2", frame_subsampling_factor=3)
    refused("no commit", "us/tiny", model_revision="main")
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    for name in ("model.safetensors", "pytorch_model.bin"):
        whole = (tmp_path / name).read_bytes()
        for damaged in (whole[:-100], b"", b"version https://git-lfs"):
            (tmp_path / name).write_bytes(damaged)
            refused(f"{name}: it is cut short or damaged")
        (tmp_path / name).unlink()
    refused("has no model.safetensors")
    config = json.loads((path := tmp_path / "config.json").read_text())
    for match, text in {
        "architecture bert": json.dumps({**config, "model_type": "bert"}),
        "input layers unlike": json.dumps({**config, "conv_stride": [5, 2]}),
        "gives no hidden_size": json.dumps({**config, "hidden_size": "wide"}),
        "not a JSON object": "[1",
    }.items():
        path.write_text(text)
        refused(match)
    monkeypatch.setattr(source, "find_spec", lambda _: None)
    refused("pip install transformers")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_model_runs_no_code_of_its_own_and_leaves_no_weight_random(tmp_path):
    model, mark = save_encoder("wav2vec2", tmp_path), tmp_path / "ran"
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "auto_map": {"AutoModel": "own.Model"}}))
    (tmp_path / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: each for name, each in weights.items() if name != "encoder.layer_norm.bias"}, path)
    with pytest.raises(KorchError, match=r"has no encoder\.layer_norm\.bias"):
        network_of(tmp_path)

    path.unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert_like_the_library(tmp_path, model, 10, 1e-4)
    torch.save({**weights, "extra": Touches(mark)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(KorchError, match="cannot be read as plain tensors"):
        network_of(tmp_path)
    assert not mark.exists()
