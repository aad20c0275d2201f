"""An OpenID provider on loopback that signs whatever a test asks for."""

import asyncio
import time
from collections import Counter
from contextlib import contextmanager
from urllib.parse import quote

from joserfc import jws, jwt
from joserfc.jwk import ECKey
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from support.doubles import serving

CLIENT_ID = "test-client"


class Issuer:
    """`keys` are published, and the last signs. `discovery` is merged into its document.

    `fetches` counts requests for "discovery" and "keys". `replies` maps either name to a response
    that is given in its place, and `delay_s` holds every reply back.
    """

    def __init__(self, path=""):
        self.path, self.url = path, None
        self.keys, self.discovery, self.replies = [], {}, {}
        self.fetches, self.delay_s = Counter(), 0
        self.rotate()

    @property
    def settings(self):
        """For `Deployment(..., **issuer.settings)`. A token's `roles` claim gives roles."""
        return {"oidc_issuer": self.url, "oidc_client_id": CLIENT_ID, "oidc_roles_claim": "roles"}

    def principal_id(self, sub):
        return f"{self.url.rstrip('/')}/{quote(sub, safe='')}"

    def token(self, sub, *, key=None, header=None, **claims):
        """An ID token that is good for an hour. A claim or header given as `None` is left out."""
        key, now = key or self.keys[-1], int(time.time())
        usual = {"iss": self.url, "sub": sub, "aud": CLIENT_ID, "iat": now, "exp": now + 3600}
        alg = {"EC": "ES256", "RSA": "RS256", "OKP": "Ed25519", "oct": "HS256"}[key.key_type]
        header = _given({"alg": alg, "kid": key.kid} | (header or {}))
        lenient = jws.JWSRegistry(algorithms=[header["alg"]], strict_check_header=False)
        return jwt.encode(header, _given(usual | claims), key, registry=lenient)

    def headers(self, sub, **claims):
        return {"Authorization": f"Bearer {self.token(sub, **claims)}"}

    def rotate(self, key=None, *, keep=True):
        """Sign with a new key from now on. Without `keep`, withdraw the old ones."""
        key = key or ECKey.generate_key("P-256")
        key.ensure_kid()
        self.keys = [*self.keys, key] if keep else [key]
        return key

    def go_down(self):
        self.replies = dict.fromkeys(("discovery", "keys"), Response(status_code=503))

    def come_up(self):
        self.replies = {}

    def app(self, url):
        self.url = url + self.path

        def route(name, path, document):
            async def answer(request):
                self.fetches[name] += 1
                await asyncio.sleep(self.delay_s)
                return self.replies.get(name) or JSONResponse(document())

            return Route(self.path.rstrip("/") + path, answer)

        def discovery():
            return {"issuer": self.url, "jwks_uri": f"{self.url.rstrip('/')}/keys"} | self.discovery

        def keys():
            return {"keys": [key.as_dict(private=False) for key in self.keys]}

        well_known = route("discovery", "/.well-known/openid-configuration", discovery)
        return Starlette(routes=[well_known, route("keys", "/keys", keys)])


def _given(values):
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def issuer(path="", **config):
    """A running `Issuer`, whose URL ends in `path`. `config` is uvicorn's."""
    double = Issuer(path)
    with serving(double.app, **config):
        yield double
