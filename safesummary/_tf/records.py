"""Reading event files."""

from __future__ import annotations

from typing import Iterator

from tensorflow.compat import v1
from tensorflow.python.util import deprecation


def read(path: str | bytes) -> Iterator[bytes]:
    """Streams a file's records and verifies their checksums, with no Session or eager runtime."""
    with deprecation.silence():
        return v1.io.tf_record_iterator(path)
