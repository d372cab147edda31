"""Files of /proc and /sys, which a container may hide and a process may take with it."""


def read_or_empty(path: str) -> str:
    try:
        with open(path, errors="replace") as stream:
            return stream.read()
    except OSError:
        return ""
