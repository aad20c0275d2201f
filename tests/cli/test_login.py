"""`login` and `whoami`, against a served harness and a provider on loopback."""

import base64
import hashlib
import json
import stat
import time
import webbrowser
from urllib.parse import parse_qsl, unquote_plus

import httpx
import pytest
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route
from support.doubles import serving
from support.issuer import CLIENT_ID, Issuer
from support.processes import Deployment

from dd_harness.transport.saved_tokens import path_for


class Provider(Issuer):
    """Signs Ada in. `waits` are the errors that it answers first; a refresh token is good once."""

    def begin(self):
        self.waits, self.lifetime, self.claims, self.grants = [], 3600, {}, []
        self.refresh, self.asked, self.declines = None, None, False
        self.secret, self.secret_at, self.secrets_seen = None, (), set()
        names = "authorization", "token", "device_authorization"
        self.discovery = {f"{name}_endpoint": f"{self.url}/{name}" for name in names}

    def app(self, url):
        async def authorization(request):
            self.asked = asked = dict(request.query_params)
            said = "error=access_denied" if self.declines else "code=the-code"
            return RedirectResponse(f"{asked['redirect_uri']}?{said}&state={asked['state']}")

        async def device(request):
            if not (asked := await self._form(request)):
                return JSONResponse({"error": "invalid_client"}, 401)
            self.asked = asked
            code = {"device_code": "the-device", "user_code": "WXYZ", "expires_in": 60}
            return JSONResponse(code | {"verification_uri": f"{url}/enter", "interval": 0})

        async def token(request):
            if not (form := await self._form(request)):
                return JSONResponse({"error": "invalid_client"}, 401)
            self.grants.append(form["grant_type"].rpartition(":")[2])
            if self.waits and isinstance(self.waits[0], Response):
                return self.waits.pop(0)
            if self.waits or not self._proves(form):
                return JSONResponse({"error": (self.waits or ["invalid_grant"]).pop(0)}, 400)
            self.refresh = f"refresh-{len(self.grants)}"
            claims = {"exp": int(time.time()) + self.lifetime, "name": "Ada", "org": "north"}
            tokens = {
                "id_token": self.token("ada", **claims | self.claims),
                "access_token": self.token("ada", **claims, aud="harness", scope="read"),
            }
            return JSONResponse(tokens | {"refresh_token": self.refresh})

        app = super().app(url)
        app.router.routes += [
            Route("/authorization", authorization),
            Route("/device_authorization", device, methods=["POST"]),
            Route("/token", token, methods=["POST"]),
        ]
        return app

    async def _form(self, request):
        """Nothing, unless it has the secret at the paths in `secret_at` and none at the others."""
        form = dict(parse_qsl((await request.body()).decode()))
        if basic := request.headers.get("authorization"):
            pair = base64.b64decode(basic.removeprefix("Basic ")).decode().split(":")
            form["client_id"], form["client_secret"] = map(unquote_plus, pair)
        self.secrets_seen.add(given := form.get("client_secret"))
        return given == (self.secret if request.url.path in self.secret_at else None) and form

    def _proves(self, form):
        if form["client_id"] != self.asked["client_id"]:
            return False
        if "refresh_token" in form:
            return form["refresh_token"] == self.refresh
        if form.get("code") != "the-code" and form.get("device_code") != "the-device":
            return False
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        proof = {"code_challenge": challenge, "code_challenge_method": "S256"}
        proof |= {"redirect_uri": form["redirect_uri"]} if "code" in form else {}
        return proof.items() <= self.asked.items()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    provider = Provider()
    with serving(provider.app):
        profile = {"roles": {"auditor": [provider.principal_id("ada")]}}
        settings = {**provider.settings, "oidc_audience": "harness", "oidc_tenant_claim": "org"}
        with Deployment(tmp_path_factory.mktemp("login"), profile=profile, **settings) as site:
            yield provider, site


@pytest.fixture
def provider(served, tmp_path, monkeypatch):
    def browse(page):
        with httpx.Client(timeout=60) as browser:
            back = browser.get(page).headers["location"]
            assert browser.get(back.partition("?")[0] + "?code=forged&state=x").status_code == 404
            browser.get(back)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("DD_CONFIG", str(served[1].config))
    monkeypatch.setattr(webbrowser, "open", browse)
    served[0].begin()
    return served[0]


def test_a_device_code_signs_in_and_other_commands_use_the_token(served, provider, cli):
    url = served[1].url
    assert "dd-harness login" in cli("whoami").err
    provider.waits = ["authorization_pending"] * 2
    done = cli("login")
    assert (done.code, provider.grants) == (0, ["device_code"] * 3)
    assert "WXYZ" in done.err
    assert "roles   auditor" in done.out
    assert stat.S_IMODE(path_for(url).stat().st_mode) == 0o600
    assert json.loads(path_for(url).read_text())["token"] not in done.out + done.err
    who = json.loads(cli("whoami", "--url", url + "/", "--json").out)
    assert (who["acting_for"]["name"], who["tenant"]) == ("Ada", "north")
    assert cli("runs", "list", "--url", url).code == 0
    assert "no agent named" in cli("call", "nobody", "{}").err
    assert path_for(url) not in (path_for(provider.url), path_for(f"{url}/other"))
    assert cli("login", "--forget").code == 0
    assert "401" in cli("whoami").err


@pytest.mark.parametrize(
    "fault",
    [
        Response(b"{", headers={"Content-Length": "9"}),  # the connection breaks
        Response(b"<h1>Bad Gateway</h1>", 502),
        JSONResponse({"error": "server_error"}, 500),
        JSONResponse({"error": "too_many_requests"}, 429),
        "temporarily_unavailable",
    ],
)
def test_a_device_code_outlasts_a_fault_of_the_provider(provider, cli, fault):
    provider.waits = [fault, "authorization_pending"]
    assert (cli("login").code, provider.grants) == (0, ["device_code"] * 3)


def test_dd_token_wins_over_the_kept_one(provider, cli, monkeypatch):
    cli("login")
    monkeypatch.setenv("DD_TOKEN", provider.token("bob", org="south"))
    assert "tenant  south" in cli("whoami").out


def test_a_browser_signs_in_with_pkce_where_there_is_no_device_flow(provider, cli):
    del provider.discovery["device_authorization_endpoint"]
    assert cli("login", "--scope", "more").code == 0
    assert provider.grants == ["authorization_code"]
    assert (provider.asked["client_id"], provider.asked["scope"]) == (
        CLIENT_ID,
        "openid profile more",
    )


def test_another_client_gets_an_access_token_for_the_server_s_audience(provider, cli):
    assert "scopes  read" in cli("login", "--client-id", "terminal").out
    assert provider.asked["audience"] == "harness"


def test_a_token_that_is_about_to_expire_is_renewed_once(provider, cli):
    provider.lifetime = 10
    cli("login")
    assert cli("whoami").code == 0
    provider.lifetime = 3600
    assert cli("whoami").code == cli("whoami").code == 0
    assert provider.grants == ["device_code", "refresh_token", "refresh_token"]


@pytest.mark.parametrize(
    ("options", "secret_at"),
    [
        ([], ()),  # as Entra, where the secret is the workbench's
        ([], ("/device_authorization", "/token")),  # as a confidential client in Keycloak
        ([], ("/token",)),
        (["--browser"], ("/token",)),
    ],
)
@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_the_secret_goes_where_it_is_wanted(provider, cli, monkeypatch, options, secret_at, method):
    provider.secret, provider.secret_at, provider.lifetime = "ab+c:d%20 é", secret_at, 10
    provider.discovery["token_endpoint_auth_methods_supported"] = [method]
    monkeypatch.setenv("DD_OIDC_CLIENT_SECRET", provider.secret)
    assert cli("login", *options).code == 0
    assert (provider.secret in provider.secrets_seen) == bool(secret_at)
    provider.secrets_seen.clear()
    assert (cli("whoami").code, provider.grants[-1]) == (0, "refresh_token")
    assert provider.secrets_seen == {provider.secret if secret_at else None}


def test_a_withdrawn_or_damaged_sign_in_says_to_sign_in_again(served, provider, cli):
    provider.lifetime = 10
    cli("login")
    provider.refresh = None
    assert "invalid_grant'; run `dd-harness login" in cli("whoami").err
    path_for(served[1].url).write_text("{")
    assert "cannot be read; run `dd-harness login" in cli("whoami").err
    assert cli("login").code == 0


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"waits": ["expired_token"]}, [], "expired_token"),
        ({"waits": ["invalid_client"]}, [], "DD_OIDC_CLIENT_SECRET"),
        ({"declines": True}, ["--browser"], "access_denied"),
        ({"claims": {"aud": "another"}}, [], "401"),
        ({"claims": {"exp": "never"}}, [], "not a signed JWT"),
        ({"discovery": {}}, [], "token_endpoint"),
        ({"discovery": {"issuer": "other"}}, [], "does not describe"),
    ],
)
def test_a_failed_sign_in_names_its_cause_and_keeps_nothing(
    served, provider, cli, changes, options, cause
):
    vars(provider).update(changes)
    done = cli("login", *options)
    assert (done.code, cause in done.err) == (2, True), done.err
    assert not path_for(served[1].url).exists()
