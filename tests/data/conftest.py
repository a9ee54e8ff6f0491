import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves its `files` on loopback. Downloads are kept in `tmp_path / "cache"`."""
    host = SimpleNamespace(
        files={}, requests=[], pauses=[], refusals=0, answering=threading.Event()
    )
    host.answering.set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.requests.append(self.path)
            if not host.answering.is_set():
                host.answering.wait()
            elif len(host.requests) <= host.refusals:
                self.send_error(503)
            elif self.path not in host.files:
                self.send_error(404)
            else:
                self.send_response(200)
                self.send_header("Content-Length", str(len(host.files[self.path])))
                self.end_headers()
                self.wfile.write(host.files[self.path])

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        host.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            "fedsim.data.builtin.download.user_cache_path", lambda _: tmp_path / "cache"
        )
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=host.pauses.append))
        yield host
        host.answering.set()
        server.shutdown()


@pytest.fixture
def all_large(monkeypatch):
    """Any file is then too large to hold in memory."""
    monkeypatch.setattr("fedsim.data.files.parts.LARGE_BYTES", 0)
