"""Reading event files."""

from __future__ import annotations

import contextlib
import struct
from typing import Iterator

from tensorflow.compat import v1
from tensorflow.python.util import deprecation


def read(path: str | bytes) -> Iterator[bytes]:
    """Streams a file's records and verifies their checksums, with no Session or eager runtime."""
    with deprecation.silence():
        return v1.io.tf_record_iterator(path)


def read_whole(path: str) -> Iterator[bytes]:
    """The records before any damage. A missing file has none."""
    with contextlib.suppress(v1.errors.OpError):
        yield from read(path)


def split(data: bytes) -> Iterator[tuple[bytes, int]]:
    """The whole records at the start of `data`, each with the number of bytes that it takes."""
    start = 0
    header = 12  # a length and its checksum
    footer = 4  # the checksum of the data
    while start + header <= len(data):
        end = start + header + struct.unpack_from("<Q", data, start)[0]
        if end + footer > len(data):
            return
        yield data[start + header : end], end + footer - start
        start = end + footer
