"""The file system for s3:// URLs: s3fs with one request an object, our own retries, and less CPU time a request."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

import s3fs
from aiobotocore.session import AioSession
from aiohttp import ClientError
from botocore import exceptions

from pipeline.inputs.remote.retries import Retries, StoreDown

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_NO_CONNECTION = (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError, exceptions.ProxyConnectionError)


class RequestTemplate(NamedTuple):
    """A successful request for a whole object. It holds the bucket's address and region, and how to sign for it."""

    endpoint: Any
    operation: Any
    request: dict[str, Any]
    bucket_url: str

    async def fetch(self, key: str) -> bytes | None:
        """Sign and send the same request for another key. None if anything goes wrong."""
        request = self.request | {"url": self.bucket_url + quote(key)}
        try:
            signed = await self.endpoint.create_request(request, self.operation)
            response = await self.endpoint.http_session.send(signed)
            body = await response.content
        except (exceptions.BotoCoreError, ClientError, TimeoutError):
            return None
        return body if response.status_code == 200 else None


class S3(s3fs.S3FileSystem):
    """An s3fs file system that retries by our policy. botocore finds the credentials, the region and the endpoint."""

    cachable = False

    def __init__(self, connections: int, **options: Any) -> None:
        self._retries = Retries()
        self._templates: dict[str, RequestTemplate] = {}  # by bucket
        self._connections = asyncio.Semaphore(connections)
        session = AioSession(profile=options.pop("profile", None))
        session.register("before-parameter-build.s3", self._before_call)
        session.register("needs-retry.s3", self._after_attempt)
        # botocore's own retries would take half a minute over seven 503s.
        config = {"max_pool_connections": connections, "retries": {"mode": "standard", "total_max_attempts": 1}}
        options["config_kwargs"] = options.get("config_kwargs", {}) | config
        options["max_concurrency"] = 1  # with more, s3fs asks for each object's size before fetching it
        super().__init__(session=session, **options)

    async def _cat_file(self, path: str, *arguments: Any, **options: Any) -> bytes:
        """Most of botocore's time goes on building a request and parsing its answer, so reuse one where possible."""
        bucket, key, _ = self.split_path(path)
        async with self._connections:
            self._retries.raise_if_down()
            template = self._templates.get(bucket)
            is_whole_object = not arguments and not options
            if template and is_whole_object:
                body = await template.fetch(key)
                if body is not None:
                    self._retries.record_answer()
                    return body
            return await super()._cat_file(path, *arguments, **options)

    def pages(self, path: str) -> Iterator[dict[str, dict[str, Any]]]:
        """The objects under a prefix, as `find` describes them, a thousand at a time."""
        bucket, _, key = path.partition("/")
        request = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", **self.req_kw}
        while True:
            page = self.call_s3("list_objects_v2", **request)
            objects = {}
            for entry in page.get("Contents") or ():
                objects[f"{bucket}/{entry['Key']}"] = {**entry, "type": "file", "size": entry["Size"]}
            if objects:
                yield objects
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _before_call(self, params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
        """botocore calls this before a request's first attempt, and hands `context` on to `_after_attempt`."""
        context["pool5"] = params, self._retries.deadline()

    def _after_attempt(
        self,
        response: Any,
        caught_exception: Exception | None,
        attempts: int,
        request_dict: dict[str, Any],
        endpoint: Any,
        operation: Any,
        **_: Any,
    ) -> float | None:
        """botocore calls this after every request, and sends it again after the seconds that this returns."""
        params, deadline = request_dict["context"]["pool5"]
        if caught_exception:
            unreachable = isinstance(caught_exception, _NO_CONNECTION)
            return self._retries.pause(attempts, deadline, str(caught_exception), unreachable)
        http_response, parsed_response = response
        status = http_response.status_code
        code = parsed_response.get("Error", {}).get("Code")
        if code in _BAD_CREDENTIALS:
            raise StoreDown(f"S3 refuses the credentials ({code}). Renew them, and run the same command again.")
        if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            return self._retries.pause(attempts, deadline, f"S3 answered {status} ({code})")
        self._retries.record_answer()

        is_whole_object = "Range" not in params and "IfMatch" not in params
        if operation.name == "GetObject" and status == 200 and is_whole_object:
            key = quote(params["Key"])
            if request_dict["url"].endswith(key):
                bucket_url = request_dict["url"].removesuffix(key)
                self._templates[params["Bucket"]] = RequestTemplate(endpoint, operation, request_dict, bucket_url)
        return None
