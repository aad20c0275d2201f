"""Packs files into a zip whose bytes depend on nothing but the files.

`zipfile` makes no such promise between versions and platforms, and takes several times as long.
"""

import struct
import zlib
from collections.abc import Mapping

_COMMON = struct.Struct("<5H3I2H")  # the fields that a local header and the directory share
_DIRECTORY_TAIL = struct.Struct("<3H2I")
_END = struct.Struct("<4H2IH")
_VERSION, _STORED, _FIRST_OF_1980 = 20, 0, (0, 0x21)
_MADE_ON_UNIX, _PLAIN_FILE = b"\x14\x03", 0o100644 << 16


def pack(files: Mapping[str, bytes]) -> bytes:
    """Uncompressed, since zlib's output differs between its builds. Names are ASCII."""
    members: list[bytes] = []
    directory, offset = b"", 0
    for name, content in files.items():
        encoded, sizes = name.encode("ascii"), (len(content), len(content))
        common = _COMMON.pack(
            _VERSION, 0, _STORED, *_FIRST_OF_1980, zlib.crc32(content), *sizes, len(encoded), 0
        )
        where = _DIRECTORY_TAIL.pack(0, 0, 0, _PLAIN_FILE, offset)
        directory += b"PK\x01\x02" + _MADE_ON_UNIX + common + where + encoded
        header = b"PK\x03\x04" + common + encoded
        members += header, content
        offset += len(header) + len(content)
    end = _END.pack(0, 0, len(files), len(files), len(directory), offset, 0)
    return b"".join((*members, directory, b"PK\x05\x06", end))
