"""A verifier that follows docs/ledger.md, and shares no code with the harness."""

import base64
import hashlib
import json

import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def unbase64(text):
    return base64.urlsafe_b64decode(text + "==")


def claims(token, typ, keys):
    header, payload, signature = token.strip().split(".")
    said = json.loads(unbase64(header))
    assert (said["alg"], said["typ"]) == ("EdDSA", typ)
    (key,) = (key for key in keys if key["kid"] == said["kid"])
    public = Ed25519PublicKey.from_public_bytes(unbase64(key["x"]))
    public.verify(unbase64(signature), f"{header}.{payload}".encode())
    return json.loads(unbase64(payload))


def check_answer(receipt, envelope, keys):
    said = claims(receipt, "dd-receipt+jwt", keys)
    assert said["envelope_hash"] == sha256(rfc8785.dumps(envelope))
    return said


def check_ledger(runs):
    """The ledger's id, the hash of each entry by position, and the keys."""
    ledger, hashes, keys, blank = None, {0: "0" * 64}, [], set()
    for file in sorted((runs / "ledger" / "main").iterdir()):
        assert file.name == f"{len(hashes):012d}.jsonl"
        for line in file.read_bytes().splitlines(keepends=True):
            entry = json.loads(line)
            header, seq = entry["header"], len(hashes)
            written = rfc8785.dumps(header)
            start = b'{"hash":"%s","header":%s' % (sha256(written).encode(), written)
            assert line.startswith(start)
            assert line.endswith(b"}\n")
            assert (header["v"], header["chain"], header["seq"]) == (1, "main", seq)
            assert header["prev"] == hashes[seq - 1]
            hashes[seq], rest, facts = entry["hash"], line[len(start) : -2], header["facts"]
            if rest.strip(b" "):
                assert (rest[:9], rest[41:50]) == (b',"salt":"', b'","body":')
                assert sha256(rest[9:41] + rest[50:]) == header["body_digest"]
            else:
                blank.add(seq)
            if header["kind"] == "chain":
                ledger = facts["ledger"]
            elif header["kind"] == "erasure":
                blank -= set(facts["erases"]["main"])
            elif header["kind"] == "key":
                if "vouch" in facts:
                    said = claims(facts["vouch"], "dd-key+jwt", keys)
                    assert (said["ledger"], said["jwk"]) == (ledger, facts["jwk"])
                keys.append(facts["jwk"])
    assert not blank
    signed = claims((runs / "checkpoint.jws").read_text(), "dd-checkpoint+jwt", keys)
    head = signed["chains"]["main"]
    assert (signed["ledger"], hashes[head["seq"]]) == (ledger, head["hash"])
    return ledger, hashes, keys
