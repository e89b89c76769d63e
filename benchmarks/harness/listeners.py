"""A stand-in for an OTLP collector."""

import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def collector(behaviour="working", port=0):
    """OTLP over HTTP: "working", "down", "hanging" or "500". Yields its URL and the paths posted to."""
    posts, closing = [], threading.Event()
    if behaviour == "down":
        yield f"http://127.0.0.1:{port or unused_port()}", posts
        return

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            posts.append(self.path)
            if behaviour == "hanging":
                closing.wait()
                return
            self.send_response(500 if behaviour == "500" else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", posts
        finally:
            closing.set()
            server.shutdown()
