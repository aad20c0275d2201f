"""The demo's helpdesk, governed by the files of docs/existing-agents.md as they are written."""

import re
from contextlib import chdir, contextmanager

import yaml

from dd_agents import library
from dd_agents.helpdesk import Helpdesk
from support.doubles import serving
from support.processes import ROOT, Deployment, free_port

KEY = "key-of-the-helpdesk-0123456789abcdef"
RETENTION, TIDY = "What is our retention policy?", "Please tidy away ds-2"
PRICE = {"input_per_million": 1000, "output_per_million": 2000, "currency": "EUR", "version": "1"}


@contextmanager
def helpdesk(folder, *arguments, price=None, **variables):
    """A running deployment whose `ask(text)` gives an envelope. Its one caller is a steward."""
    site, port = Deployment(folder), free_port()
    grant = f"http://127.0.0.1:{port}/grant"
    passed, heard = set(), {}

    async def agent(scope, receive, send):
        heard.update((k.decode(), v.decode()) for k, v in scope.get("headers", ()))
        await app(scope, receive, send)

    def passes_on(*headers):
        """As instrumentation does, from the request that the agent is answering."""
        passed.clear()
        passed.update(headers)

    class Instrumented(Helpdesk):
        @property
        def headers(self):
            return super().headers | {name: heard[name] for name in passed}

    app = Instrumented(f"{grant}/v1", f"{grant}/mcp/library", KEY).app()
    site.passes_on = passes_on
    with (
        chdir(folder),
        serving(lambda _: library.server.streamable_http_app()) as tools,
        serving(lambda _: agent) as url,
    ):
        page = (ROOT / "docs/existing-agents.md").read_text()
        page = page.replace("http://127.0.0.1:9000", url).replace("http://127.0.0.1:9100", tools)
        for block, adds, name in re.findall(
            r"```yaml\n(# (add to )?(\w+\.yaml).*?)```", page, re.S
        ):
            with (folder / name).open("a" if adds else "w") as file:
                file.write(block.replace("urn:example:steward", "urn:example:pilot"))
        (folder / "helpdesk.key").write_text(f"{KEY}\n")
        [target] = yaml.safe_load((folder / "models.yaml").read_text())["targets"]
        target |= {"transport": "python", "callable": "dd_agents.stand_in:answer", "price": price}
        del target["url"]
        site.write("models.yaml", {"targets": [target]})
        site.ask = lambda text: site.envelope(
            "helpdesk", {"schema_class": "Message", "message_text": text}
        )
        try:
            yield site.start(*arguments, port=port, **variables)
        finally:
            site.stop()
