"""Puts uv in .tools/bin. Needs only the standard library, as some systems ship Python without pip."""

import hashlib
import importlib.util
import io
import json
import platform
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import Request, urlopen

VERSION = "0.13.15"
INDEX = "https://pypi.org/simple/uv/"
TOOLS = Path(__file__).resolve().parent.parent / ".tools"


def with_pip() -> None:
    """Preferred, because it follows the user's index and proxy settings."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(TOOLS)]
    subprocess.run([*pip, f"uv=={VERSION}"], check=True)


def from_wheel() -> None:
    with urlopen(Request(INDEX, headers={"Accept": "application/vnd.pypi.simple.v1+json"}), timeout=60) as page:
        files = json.load(page)["files"]
    libc = "manylinux" if platform.libc_ver()[0] == "glibc" else "musllinux"
    marks = (f"uv-{VERSION}-", "macosx" if sys.platform == "darwin" else libc, f"_{platform.machine()}.")
    wheel = next((file for file in files if all(mark in file["filename"] for mark in marks)), None)
    if wheel is None:
        sys.exit("uv has no build for this system. Install it yourself, then run make again.")
    with urlopen(urljoin(INDEX, wheel["url"]), timeout=300) as download:
        content = download.read()
    if hashlib.sha256(content).hexdigest() != wheel["hashes"]["sha256"]:
        sys.exit("The download of uv was damaged. Run make again.")
    program = TOOLS / "bin/uv"
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_bytes(zipfile.ZipFile(io.BytesIO(content)).read(f"uv-{VERSION}.data/scripts/uv"))
    program.chmod(0o755)


if __name__ == "__main__":
    print(f"Fetching uv {VERSION} into {TOOLS}")
    try:
        with_pip() if importlib.util.find_spec("pip") else from_wheel()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Could not fetch uv: {error}")
