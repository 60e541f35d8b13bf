"""A loopback UM-Bridge server that sends scripted replies."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import retrodict as rd

SERVER_INFO = {
    "protocolVersion": 1.0,
    "models": ["forward"],
    "support": {"Evaluate": True, "Gradient": True},
    "inputSizes": [1],
    "outputSizes": [1],
}


SUCCESS_REPLY = 200, '{"output": [[2.5]]}', {}


@contextmanager
def serve_replies(*replies, delay_seconds=0.0):
    """Yield a model whose server sends `replies` in order, and the list of inputs received."""
    inputs = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status, body, headers = 200, json.dumps(SERVER_INFO), {}
            if "input" in request:
                status, body, headers = replies[min(len(inputs), len(replies) - 1)]
                inputs.append(request["input"])
                time.sleep(delay_seconds)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield rd.UMBridge(f"http://127.0.0.1:{server.server_port}"), inputs
        finally:
            server.shutdown()
