"""Runs ruff on all code and mypy on the source."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .environment import HOME, PACK


def main() -> int:
    failed = subprocess.call([sys.executable, "-m", "ruff", "check"], cwd=PACK)
    failed |= subprocess.call([sys.executable, "-m", "ruff", "format", "--check"], cwd=PACK)
    with tempfile.TemporaryDirectory() as scratch:
        # The checkout's own name need not be importable, so mypy sees a copy under the name that tests use.
        package = Path(scratch, "flux_steep")
        for folder in ("nodes", "steep"):
            shutil.copytree(PACK / folder, package / folder)
        shutil.copy(PACK / "__init__.py", package)
        shutil.copytree(PACK / "tools", Path(scratch, "tools"))
        options = ["--config-file", str(PACK / "pyproject.toml"), "--cache-dir", str(HOME / "mypy")]
        failed |= subprocess.call([sys.executable, "-m", "mypy", *options, "flux_steep", "tools"], cwd=scratch)
    return failed


if __name__ == "__main__":
    sys.exit(main())
