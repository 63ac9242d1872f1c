"""Serves a job's page on localhost. The page asks for a newer version every few seconds."""

import contextlib
import secrets
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from virtualflow_api.job import Job
from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import printable
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.report.history import read_history
from virtualflow_cli.report.page import render

LOCAL_NAMES = ("localhost", "127.0.0.1")
# A long history takes a while to draw, so the page waits longer then, and leaves the processor to the job.
SCRIPT = """
let shown;
async function refresh() {
  const start = Date.now();
  try {
    if (document.hidden) return;
    const answer = await fetch(location.href), text = await answer.text();
    if (!answer.ok) throw new Error(text);
    if (text !== shown) document.body.replaceWith(new DOMParser().parseFromString(text, "text/html").body);
    shown = text;
  } catch (error) {
    const cause = error instanceof TypeError ? "Its server does not answer." : error.message;
    document.body.dataset.trouble = `This page is out of date. ${cause}`;
    shown = null;
  } finally {
    setTimeout(refresh, Math.max(2000, 5 * (Date.now() - start)));
  }
}
setTimeout(refresh, 2000);
"""


class ReportServer:
    """Serves the page at `url`, from a thread of its own, until it is closed. It is a context manager.

    The URL holds a token, because every user of this machine can connect to the port.
    """

    def __init__(self, read_job: Callable[[], Job], folder: JobFolder | None, port: int = 0) -> None:
        if not 0 <= port < 2**16:
            raise UserError(f"The port is {port}. Give one from 1 to 65535, or leave it out to get a free one.")
        self._read_job, self._folder = read_job, folder
        self._lock = threading.Lock()
        self._drawn: tuple[Job, str] | None = None
        read_job()  # A job that is not there is refused now, and not in the browser.
        path = f"/?token={secrets.token_hex(24)}"
        try:
            self._server = ThreadingHTTPServer(("127.0.0.1", port), lambda *words: _Handler(path, self._page, *words))
        except OSError as error:
            raise UserError(f"Port {port} cannot be used: {error.strerror}. Leave it out to get a free one.") from None
        self.url = f"http://localhost:{self._server.server_port}{path}"
        threading.Thread(target=self._server.serve_forever, name="virtualflow-report", daemon=True).start()

    def __repr__(self) -> str:
        return f"<report at {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _page(self) -> str:
        """Returns the page of the job as it is now. It is drawn again only if the job has changed."""
        with self._lock:  # Matplotlib's settings are global.
            job, folder = self._read_job(), self._folder
            if not self._drawn or self._drawn[0] != job:
                self._drawn = job, render(job, read_history(job, folder), folder.path if folder else None, SCRIPT)
            return self._drawn[1]


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, page_path: str, page: Callable[[], str], *connection: Any) -> None:
        self._page_path, self._page = page_path, page
        with contextlib.suppress(ConnectionError):  # The tab has been closed.
            super().__init__(*connection)

    def do_GET(self) -> None:
        # Any website can point a name of its own at 127.0.0.1, and then read the answers. The port may be a tunnel's.
        if self.headers.get("Host", "").partition(":")[0].lower() not in LOCAL_NAMES:
            return self._answer(HTTPStatus.FORBIDDEN, "The report is served only under the name localhost.")
        if not secrets.compare_digest(self.path.encode(), self._page_path.encode()):
            return self._answer(HTTPStatus.FORBIDDEN, "Open the address that the command printed, with its token.")
        try:
            page = self._page()
        except (UserError, OSError) as error:
            return self._answer(HTTPStatus.SERVICE_UNAVAILABLE, printable(str(error)))
        self._answer(HTTPStatus.OK, page, "text/html")

    def _answer(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Keeps a line for each request out of the terminal."""
