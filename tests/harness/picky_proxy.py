"""A relay before an S3 server that can be away, and that refuses what some S3-compatible stores refuse."""

import http.client
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class PickyProxy(ThreadingHTTPServer):
    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url, self.target = f"http://127.0.0.1:{self.server_port}", urlsplit(endpoint).netloc
        self.away, self.turned_away = False, 0
        self.parts = defaultdict(dict)
        """Of each upload, its parts' sizes."""
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        proxy, query = self.server, parse_qs(urlsplit(self.path).query)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if proxy.away:
            proxy.turned_away += 1
            return self.send_error(503)
        if any("checksum" in name.lower() for name in self.headers):
            return self.send_error(400, "no checksum headers")
        if "partNumber" in query:
            proxy.parts[query["uploadId"][0]][int(query["partNumber"][0])] = len(body)
        line = http.client.HTTPConnection(proxy.target)
        line.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        answer = line.getresponse()
        data = answer.read()
        line.close()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        if not answer.getheader("Content-Length"):
            self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass
