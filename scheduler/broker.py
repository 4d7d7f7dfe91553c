"""The embedded broker: kombu's filesystem transport, with writes made atomic.

The stock transport creates a message's file and then fills it. A worker that looks in between reads an
empty file and exits.
"""

import time
import uuid
from pathlib import Path
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps


class Channel(filesystem.Channel):
    def _put(self, queue: str, message: Any, **options: Any) -> None:  # type: ignore[override]
        file = Path(self.data_folder_out) / f"{time.time_ns()}_{uuid.uuid4()}.{queue}.msg"
        unfinished = file.with_suffix(".part")
        unfinished.write_text(dumps(message), encoding="utf-8")
        unfinished.replace(file)


class Transport(filesystem.Transport):
    Channel = Channel
