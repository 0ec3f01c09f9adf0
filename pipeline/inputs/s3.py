"""s3fs, with one request for each object, our own retries, and less work for each request."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

import s3fs
from aiobotocore.session import AioSession
from aiohttp import ClientError
from botocore import exceptions

from pipeline.inputs.retries import Retries, StoreDown

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_NO_CONNECTION = (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError, exceptions.ProxyConnectionError)


class Example(NamedTuple):
    """A request for a whole object that worked. It holds the bucket's address and region, and how to sign for it."""

    endpoint: Any
    operation: Any
    request: dict[str, Any]
    bucket_url: str

    async def repeat(self, key: str) -> bytes | None:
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
    """The file system behind s3:// URLs. botocore finds the credentials, the region and the endpoint."""

    cachable = False

    def __init__(self, connections: int, **options: Any) -> None:
        self._retries = Retries()
        self._examples: dict[str, Example] = {}  # by bucket
        self._turns = asyncio.Semaphore(connections)
        session = AioSession(profile=options.pop("profile", None))
        session.register("before-parameter-build.s3", self._before_call)
        session.register("needs-retry.s3", self._after_attempt)
        # botocore's own retries would take half a minute over seven 503s.
        config = {"max_pool_connections": connections, "retries": {"mode": "standard", "total_max_attempts": 1}}
        options["config_kwargs"] = options.get("config_kwargs", {}) | config
        options["max_concurrency"] = 1  # with more, s3fs asks for each object's size before fetching it
        super().__init__(session=session, **options)

    async def _cat_file(self, path: str, *arguments: Any, **options: Any) -> bytes:
        """Most of botocore's time goes on building a request and parsing its answer, so repeat one where possible."""
        bucket, key, _ = self.split_path(path)
        async with self._turns:
            self._retries.check()
            example = self._examples.get(bucket)
            if example and not arguments and not options and (body := await example.repeat(key)) is not None:
                self._retries.answered()
                return body
            return await super()._cat_file(path, *arguments, **options)

    def pages(self, path: str) -> Iterator[dict[str, dict[str, Any]]]:
        """The objects under a prefix, as `find` describes them, a thousand at a time."""
        bucket, _, key = path.partition("/")
        request = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", **self.req_kw}
        while True:
            page = self.call_s3("list_objects_v2", **request)
            if objects := page.get("Contents"):
                yield {f"{bucket}/{one['Key']}": {**one, "type": "file", "size": one["Size"]} for one in objects}
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _before_call(self, params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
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
        status, code = response[0].status_code, response[1].get("Error", {}).get("Code")
        if code in _BAD_CREDENTIALS:
            raise StoreDown(f"S3 refuses the credentials ({code}). Renew them, and run the same command again.")
        if status in _PASSING_STATUSES or code in _PASSING_CODES:
            return self._retries.pause(attempts, deadline, f"S3 answered {status} ({code})")
        self._retries.answered()
        if operation.name == "GetObject" and status == 200 and not {"Range", "IfMatch"} & params.keys():
            url, key = request_dict["url"], quote(params["Key"])
            if url.endswith(key):
                self._examples[params["Bucket"]] = Example(endpoint, operation, request_dict, url.removesuffix(key))
        return None
