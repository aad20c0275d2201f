"""Servers that a test sets up as the harness's peers."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from support.processes import eventually


@contextmanager
def serving(make_app, port=0, **config):
    """Serve `make_app(url)`, an ASGI application, on loopback in a thread; gives the URL."""
    with socket.create_server(("127.0.0.1", port), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scheme = "https" if "ssl_certfile" in config else "http"
        url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        options = {"log_level": "critical", "log_config": None, "timeout_graceful_shutdown": 0.2}
        server = uvicorn.Server(uvicorn.Config(make_app(url), ws="none", **options | config))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join(20)
