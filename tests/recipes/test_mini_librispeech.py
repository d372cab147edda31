import gzip
import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import soundfile

from orchestrator.errors import InputError
from orchestrator.recipe import resolve as recipe
from orchestrator.recipe.resolve import read_inputs, resolve_options


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_part(folder, speakers):
    for speaker in speakers:
        chapter = Path(folder, str(speaker), "7")
        chapter.mkdir(parents=True)
        soundfile.write(chapter / f"{speaker}-7-0000.flac", np.zeros(160), 16000)
        (chapter / f"{speaker}-7.trans.txt").write_text(f"{speaker}-7-0000 YES\n")


def read(**options):
    return read_inputs(resolve_options({"recipe": "mini_librispeech", **options}))


def sizes(inputs):
    return {name: len(utterances) for name, utterances in inputs.sets.items()}


def test_it_uses_what_the_folder_has_unless_the_user_gives_another():
    write_part("corpus/LibriSpeech/train-clean-5", range(10))
    with pytest.raises(InputError, match="it has no dev-clean-2"):
        read(corpus="corpus")
    write_part("corpus/LibriSpeech/dev-clean-2", [20, 21])
    for folder in ("corpus", "corpus/LibriSpeech"):
        bare = read(corpus=folder)
        assert sizes(bare) == {"train": 9, "dev": 1, "dev-clean-2": 2}
        assert (bare.lm, bare.spelling.alphabet) == (None, ["E", "S", "Y"])

    write_part("corpus/dev-tune", [30, 31, 32])
    for name in ("lm.arpa.gz", "cmudict.dict"):
        Path("corpus", name).touch()
    whole = read(corpus="corpus", recipe="mini_librispeech_large")
    assert sizes(whole) == {"train": 10, "dev": 3, "dev-clean-2": 2}
    assert (whole.lm, whole.spelling.path) == (Path("corpus/lm.arpa.gz"), "corpus/cmudict.dict")
    assert whole.spelling.unstressed
    assert read(corpus="corpus/LibriSpeech").spelling.path == "corpus/cmudict.dict"
    own = read(corpus="corpus", lm="my.arpa", lexicon="my.txt")
    assert (own.lm, own.spelling.path) == (Path("my.arpa"), "my.txt")


def test_without_a_corpus_it_downloads_the_parts_a_lexicon_and_a_model(monkeypatch):
    Path("site").mkdir()
    for part, speakers in (("train-clean-5", range(10)), ("dev-clean-2", [20, 21])):
        write_part(f"{part}/LibriSpeech/{part}", speakers)
        Path(part, "LibriSpeech/LICENSE.TXT").write_text("in both archives")
        shutil.make_archive(f"site/{part}", "gztar", part, "LibriSpeech")
    Path("site/librispeech-lexicon.txt").write_text("YES  Y EH1 S\n")
    Path("site/3-gram.pruned.3e-7.arpa.gz").write_bytes(gzip.compress(b"\\data\\\n"))
    script = recipe._script(resolve_options({"recipe": "mini_librispeech"}))
    files = [Path("site", Path(url).name) for url in script["DOWNLOAD"].md5s]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="site")) as server:
        site = f"http://127.0.0.1:{server.server_port}"
        md5s = {f"{site}/{file.name}": hashlib.md5(file.read_bytes()).hexdigest() for file in files}
        script["DOWNLOAD"] = replace(script["DOWNLOAD"], md5s=md5s)
        monkeypatch.setattr(recipe, "_script", lambda _: script)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            inputs = read()
        finally:
            server.shutdown()
    assert sizes(inputs) == {"train": 9, "dev": 1, "dev-clean-2": 2}
    assert inputs.spelling.lexicon([]).pronunciations == {"YES": [("Y", "EH", "S")]}
    assert inputs.lm.read_bytes() == Path("site", inputs.lm.name).read_bytes()
    assert not list(Path("downloads").rglob("*.tar.gz"))
