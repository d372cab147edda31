"""`install.py DIR` unpacks the bundle beside it, into an environment that borrows the host's packages.

It runs on the host's own Python, before korch is there.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

HOST_PACKAGES = ("torch", "numpy", "safetensors", "pytest", "pip")


def install(bundle, directory):
    found = {name: importlib.util.find_spec(name) for name in HOST_PACKAGES}
    if missing := [name for name, spec in found.items() if spec is None]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Name another: PYTHON=/path/to/python run.sh OUT"
        )
    packed_for, version = (bundle / "python-version").read_text().strip(), "{}.{}".format(*sys.version_info)
    if packed_for != version:
        sys.exit(f"the bundle is for Python {packed_for}. Pack it again: tests/gpu/bundle.sh DIR {version}")
    for archive in bundle.glob("*.tar.gz"):
        subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", directory], check=True)

    venv.create(directory / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", directory / "env/bin/python", "install"]
    flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--ignore-installed"]
    if subprocess.run([*pip, *flags, *bundle.glob("wheels/*.whl")]).returncode:
        sys.exit("pip could not install the bundle's wheels.")

    # Also where the host's Python is itself a virtual environment, which --system-site-packages passes over.
    sites = dict.fromkeys(str(Path(spec.origin).parent.parent) for spec in found.values())
    lines = [f"import site; site.addsitedir({site!r})" for site in sites]
    torch = found["torch"]
    if not os.path.exists(torch.cached) and not os.access(Path(torch.origin).parent, os.W_OK):
        # Otherwise every worker compiles torch's source again.
        lines.insert(0, f"import sys; sys.pycache_prefix = {str(directory / 'cache/python')!r}")
    (directory / f"env/lib/python{version}/site-packages/host.pth").write_text("\n".join(lines))
    shutil.copy(bundle / "commit", directory / "source")


if __name__ == "__main__":
    install(Path(__file__).parent, Path(sys.argv[1]))
