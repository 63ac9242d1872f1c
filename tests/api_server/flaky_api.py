"""A proxy in front of the test cluster's API server that fails on request."""

import asyncio
import collections
import json
import secrets
import ssl
import threading

import aiohttp
from aiohttp import web

from virtualflow_operator.kube.client import load_configuration


class FlakyApi:
    """`fault` maps a request to the name of a fault, or to None. `fired` counts the faults by name."""

    def __init__(self, kubeconfig):
        self.fault = lambda request: None
        self.fired = collections.Counter()
        self.writes = 0
        self.token = secrets.token_hex()
        self._upstream = load_configuration(kubeconfig)
        self._watches = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = self._call(self._start())

    def kubeconfig(self):
        return {
            "current-context": "flaky",
            "contexts": [{"name": "flaky", "context": {"cluster": "flaky", "user": "flaky"}}],
            "clusters": [{"name": "flaky", "cluster": {"server": self.url}}],
            "users": [{"name": "flaky", "user": {"token": self.token}}],
        }

    def cut_watches(self):
        async def cut():
            for transport in self._watches:
                transport.abort()

        self._call(cut())

    def close(self):
        self._call(self._runner.cleanup())
        self._call(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        tls = ssl.create_default_context(cafile=self._upstream.ssl_ca_cert)
        if self._upstream.cert_file:
            tls.load_cert_chain(self._upstream.cert_file, self._upstream.key_file)
        bearer = (await self._upstream.auth_settings()).get("BearerToken")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls), headers={"Authorization": bearer["value"]} if bearer else {}
        )
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return _status(401)
        self.writes += request.method != "GET"
        if fault := self.fault(request):
            self.fired[fault] += 1
        if code := {"expired": 410, "broken watch": 500}.get(fault):
            return web.Response(text=json.dumps({"type": "ERROR", "object": {"kind": "Status", "code": code}}) + "\n")
        if isinstance(fault, int):
            return _status(fault)

        transport = request.transport
        if "watch" in request.query:
            self._watches.add(transport)
        headers = {name: request.headers[name] for name in ("Accept", "Content-Type") if name in request.headers}
        url, body = self._upstream.host + request.path_qs, await request.read()
        try:
            async with self._session.request(request.method, url, data=body or None, headers=headers) as upstream:
                if fault == "answer lost":
                    return _status(504)
                response = web.StreamResponse(status=upstream.status, headers={"Content-Type": "application/json"})
                await response.prepare(request)
                async for chunk in upstream.content.iter_any():
                    await response.write(chunk)
                return response
        finally:
            self._watches.discard(transport)


def _status(code):
    body = {"kind": "Status", "code": code, "message": "injected by the test"}
    return web.json_response(body, status=code, headers={"Retry-After": "1"} if code == 429 else {})
