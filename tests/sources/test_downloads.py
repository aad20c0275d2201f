"""A download gives the file itself, from synchronous code or under a running loop."""

import gzip
import hashlib

from starlette.responses import Response
from support.doubles import serving

from dd_harness.sources.library import download


async def test_a_file_that_its_store_keeps_compressed_has_its_own_hash(tmp_path):
    content = b"id,name\n1,one\n"
    stored = Response(gzip.compress(content), headers={"Content-Encoding": "gzip"})
    with serving(lambda _: stored, lifespan="off") as url:
        download(f"{url}/a.csv", tmp_path / "a.csv", hashlib.sha256(content).hexdigest())
    assert (tmp_path / "a.csv").read_bytes() == content
