"""A stand-in for S3 on the loopback interface, with latency, a count of requests and scripted failures."""

import asyncio
import threading
import zlib
from collections import Counter, defaultdict, deque
from urllib.parse import unquote
from xml.sax.saxutils import escape

from aiohttp import web

PAGE = 1000
DROP = "drop the connection"
CUT = "cut the body short"
ERROR_CODES = {403: "InvalidAccessKeyId", 404: "NoSuchKey", 412: "PreconditionFailed", 503: "SlowDown"}


class S3Server:
    """Serves `objects`, named `bucket/key`, from a thread. It checks no signature.

    Requests are of four kinds: LIST, HEAD, GET and RANGE. `failures[kind]` is a queue of what the next ones get in
    place of their answer: a status, a status and an error code, DROP, CUT, or None for no failure.
    """

    def __init__(self, objects=None, latency=0.0, port=0):
        self.objects = objects or {}
        self.latency = latency
        self.port = port
        self.requests = Counter()
        self.failures = defaultdict(deque)
        self.forbidden = set()  # objects that these credentials may not read
        self.in_flight = 0
        self.most_at_once = 0
        self.region = None  # if set, requests that are signed for another are sent here
        self.last_request = None

    @property
    def environment(self):
        """The variables that point a client here, and nowhere else."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._runner = self._loop.run_until_complete(self._listen())
        _, self.port = self._runner.addresses[0]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _listen(self):
        server = web.Server(self._answer, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port, backlog=1024).start()
        return runner

    async def _answer(self, request):
        name = unquote(request.rel_url.raw_path[1:])
        kind = _kind_of(request)
        self.requests[kind] += 1
        self.last_request = request
        failure = self.failures[kind].popleft() if self.failures[kind] else None
        self.in_flight += 1
        self.most_at_once = max(self.most_at_once, self.in_flight)
        await asyncio.sleep(self.latency)
        self.in_flight -= 1
        if self.region and f"/{self.region}/s3/" not in request.headers["Authorization"]:
            return web.Response(status=301, headers={"x-amz-bucket-region": self.region})
        if failure in (DROP, CUT):
            if failure == CUT:
                request.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n\xff\xd8\xff")
            request.transport.close()
            return web.Response()
        if failure:
            return _error(*failure) if isinstance(failure, tuple) else _error(failure)
        return self._list(name.rstrip("/"), request.query) if kind == "LIST" else self._object(name, request)

    def _object(self, name, request):
        if "/" not in name:  # a bucket
            return web.Response()
        if name in self.forbidden:
            return _error(403, "AccessDenied")
        if name not in self.objects:
            return _error(404)
        data = self.objects[name]
        headers = {"ETag": _etag(data), "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if request.headers.get("If-Match", headers["ETag"]).strip('"') != headers["ETag"].strip('"'):
            return _error(412)
        if "Range" not in request.headers:
            return web.Response(body=data, headers=headers)
        start, stop, _ = request.http_range.indices(len(data))
        if start >= len(data):
            return _error(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return web.Response(status=206, body=data[start:stop], headers=headers)

    def _list(self, bucket, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        entries = {}  # the data by key, or None for a folder
        for name, data in self.objects.items():
            if not name.startswith(f"{bucket}/{prefix}"):
                continue
            key = name.removeprefix(f"{bucket}/")
            below_prefix = key.removeprefix(prefix)
            if delimiter and delimiter in below_prefix:
                folder, _, _ = below_prefix.partition(delimiter)
                entries[prefix + folder + delimiter] = None
            else:
                entries[key] = data
        start = int(query.get("continuation-token", 0))
        stop = start + min(PAGE, int(query.get("max-keys", PAGE)))
        page = [_entry(key, entries[key]) for key in sorted(entries)[start:stop]]
        more = stop < len(entries)
        tail = f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(more).lower()}</IsTruncated>"
        if more:
            tail += f"<NextContinuationToken>{stop}</NextContinuationToken>"
        return web.Response(text=f"<ListBucketResult>{''.join(page)}{tail}</ListBucketResult>")


def _kind_of(request):
    if "list-type" in request.query:
        return "LIST"
    return "RANGE" if "Range" in request.headers else request.method


def _etag(data):
    return f'"{zlib.crc32(data):08x}"'


def _entry(key, data):
    if data is None:
        return f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
    return (
        f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size><ETag>{_etag(data)}</ETag>"
        "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
    )


def _error(status, code=None):
    code = code or ERROR_CODES.get(status, "InternalError")
    return web.Response(status=status, text=f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")
