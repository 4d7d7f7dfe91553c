"""Installs the working tree as a user would, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[2]


def _uv(*arguments, cwd=ROOT, **env):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], cwd=cwd, env=os.environ | env, check=True)


def wheel(folder):
    _uv("build", "--python", sys.executable, "--out-dir", folder / "dist")
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    """A repository of its own, so that what is not committed yet is tested too."""
    repository = folder / "backfillwatch.git"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test"]
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=test"], cwd=ROOT, check=True)
    return f"git+{repository.as_uri()}"


def install(source, product, monkeypatch):
    """From here on `Product` runs the installed command. It has the locked versions, and no test dependency."""
    folder = product.folder
    pins = folder / "pins.txt"
    _uv("export", "--frozen", "--no-dev", "--no-hashes", "--no-emit-project", "--output-file", pins)
    places = {"UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
    _uv("tool", "install", "--python", sys.executable, "--constraints", pins, source, cwd=folder, **places)
    monkeypatch.setattr("tests.support.product.COMMAND", str(folder / "bin/backfillwatch"))
    # The first run compiles what it imports, which on a busy machine outlasts the wait for `up`.
    product.succeed("manage", "check")
