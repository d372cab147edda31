import hashlib
import io
import socket
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from orchestrator.corpus.download import Download, PublishedFiles
from orchestrator.errors import KorchError

FILES = {"top/etc/list": b"a\n", "top/wav/x/a.wav": bytes(range(256)) * 50, "top/README": b"unused"}
KEPT = {name.removeprefix("top/"): content for name, content in FILES.items() if "README" not in name}
LISTING = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in KEPT.items())
CHECKSUM = hashlib.sha256(LISTING.encode()).hexdigest()


def pack(files, mode="w:gz", link=None):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        if link:
            member = tarfile.TarInfo(link[0])
            member.type, member.linkname = tarfile.SYMTYPE, link[1]
            archive.addfile(member)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def files_under(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def serve(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")

    def publish(content):
        if content is not None:
            (site / "c.tar").write_bytes(content)
        return Download(f"http://127.0.0.1:{server.server_port}/c.tar", CHECKSUM, "c", ("etc/*", "wav/*.wav"))

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield publish
        server.shutdown()


@pytest.mark.parametrize("mode", ["w:gz", "w:xz"])
def test_fetches_once_however_it_is_compressed(serve, tmp_path, mode):
    download = serve(pack(FILES, mode))
    assert download.fetch(tmp_path) == download.location(tmp_path) == tmp_path / "c"
    assert files_under(tmp_path / "c") == KEPT
    assert serve(b"gone").fetch(tmp_path) == tmp_path / "c"
    assert list(tmp_path.iterdir()) == [tmp_path / "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pack({**FILES, "top/etc/list": b"b\n"}), "does not hold the expected files"),
        (pack(FILES, "w")[:5000], "cannot download"),
        (b"<html>Log in</html>", "cannot download"),
        (None, "not found"),
    ],
    ids=["changed", "cut", "web page", "missing"],
)
def test_a_bad_download_leaves_nothing(serve, tmp_path, content, message):
    with pytest.raises(KorchError, match=f"{message}.*corpus=DIR"):
        serve(content).fetch(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_published_file_with_another_md5_leaves_nothing(serve, tmp_path):
    download = PublishedFiles({serve(b"changed").url: hashlib.md5(b"published").hexdigest()}, "c")
    with pytest.raises(KorchError, match=r"does not hold the expected files.*corpus=DIR"):
        download.fetch(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_offline(tmp_path):
    # A port that is ours, and on which nothing listens.
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        download = Download(f"http://127.0.0.1:{reserved.getsockname()[1]}/c.tar", CHECKSUM, "c")
        with pytest.raises(KorchError, match=r"refused.*corpus=DIR"):
            download.fetch(tmp_path)


def test_nothing_is_written_outside_the_corpus(serve, tmp_path):
    strays = {"top/etc/../../../stray": b"x", f"{tmp_path}/etc/stray": b"x"}
    serve(pack(FILES | strays, link=("top/etc", str(tmp_path)))).fetch(tmp_path)
    assert files_under(tmp_path) == {f"c/{name}": content for name, content in KEPT.items()}
