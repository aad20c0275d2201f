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


def signer(token):
    return json.loads(unbase64(token.partition(".")[0]))["kid"]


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


def check_chain(folder):
    """Each entry's hash and header, and whether it is erased."""
    prev, seq = "0" * 64, 1
    for file in sorted(folder.iterdir()):
        assert file.name == f"{seq:012d}.jsonl"
        for line in file.read_bytes().splitlines(keepends=True):
            entry = json.loads(line)
            header = entry["header"]
            written = rfc8785.dumps(header)
            start = b'{"hash":"%s","header":%s' % (sha256(written).encode(), written)
            assert line.startswith(start)
            assert line.endswith(b"}\n")
            assert (header["v"], header["chain"], header["seq"]) == (1, folder.name, seq)
            assert header["prev"] == prev
            rest = line[len(start) : -2]
            if rest.strip(b" "):
                assert (rest[:9], rest[41:50]) == (b',"salt":"', b'","body":')
                assert sha256(rest[9:41] + rest[50:]) == header["body_digest"]
            prev, seq = entry["hash"], seq + 1
            yield entry["hash"], header, not rest.strip(b" ")


def check_ledger(runs):
    """The ledger's id, the hash of each entry by chain and position, and the keys."""
    ledgers, hashes, published, blank, excused = set(), {}, [], set(), set()
    for folder in (runs / "ledger").iterdir():
        for digest, header, erased in check_chain(folder):
            place, facts = (folder.name, header["seq"]), header["facts"]
            hashes[place] = digest
            blank |= {place} if erased else set()
            if header["seq"] == 1:
                ledgers.add(facts["ledger"])
            elif header["kind"] == "erasure":
                excused |= {(chain, seq) for chain, seqs in facts["erases"].items() for seq in seqs}
            elif header["kind"] == "key":
                published.append(facts)
    assert blank <= excused
    (ledger,) = ledgers
    keys = [facts["jwk"] for facts in published if "vouch" not in facts]
    for key in keys:  # which grows, as each key vouches for the next
        for facts in published:
            if "vouch" in facts and signer(facts["vouch"]) == key["kid"]:
                said = claims(facts["vouch"], "dd-key+jwt", [key])
                assert (said["ledger"], said["jwk"]) == (ledger, facts["jwk"])
                assert facts["jwk"] not in keys
                keys.append(facts["jwk"])
    assert len(keys) == len(published)
    signed = claims((runs / "checkpoint.jws").read_text(), "dd-checkpoint+jwt", keys)
    assert signed["ledger"] == ledger
    assert signed["chains"].keys() == {chain for chain, _ in hashes}
    assert all(hashes[chain, at["seq"]] == at["hash"] for chain, at in signed["chains"].items())
    return ledger, hashes, keys
