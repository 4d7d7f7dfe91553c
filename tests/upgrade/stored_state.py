"""Reads the state that a release stored. tests/fixtures/README.md describes the files."""

import json
import lzma
from datetime import datetime
from pathlib import Path

RELEASES = ["d4a8080"]


def file_of(release, vendor):
    return Path(__file__).parents[1] / f"fixtures/stored-{release}-{vendor}.json.xz"


def read(file):
    def with_times(value):
        return datetime.fromisoformat(value["$time"]) if "$time" in value else value

    return json.loads(lzma.decompress(Path(file).read_bytes()), object_hook=with_times)
