"""Follows a file that another host appends to."""

from pathlib import Path


class Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> bytes:
        """The whole lines that are new. The file is opened anew, since only then does NFS look for news."""
        with self._path.open("rb") as stream:
            stream.seek(self._offset)
            # NFS can show a file's new length before its new bytes, as zeros.
            news = stream.read().partition(b"\0")[0]
        lines = news[: news.rfind(b"\n") + 1]
        self._offset += len(lines)
        return lines
