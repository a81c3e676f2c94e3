"""Reads the body of a request, within limits of size, time and nesting."""

import asyncio
import json
import re

from starlette.requests import Request

from jaxspec.files import MAX_JSON_DEPTH, is_nested_deeper
from jaxspec.serving.errors import ApiError
from jaxspec.serving.fields import Json

MAX_BODY_BYTES, MAX_WITH_IMAGES = 4 * 2**20, 64 * 2**20
_IMAGE_DATA = re.compile(rb"[A-Za-z0-9+/\\]{1024,}")
_IMAGE_KEY = re.compile(rb'base64|"images"')


async def read_upload(http: Request, timeout: float) -> bytearray:
    _require_small(int(http.headers.get("content-length", 0)), MAX_WITH_IMAGES)
    data = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for piece in http.stream():
                data += piece
                _require_small(len(data), MAX_WITH_IMAGES)
    except TimeoutError:
        message = f"The body did not arrive within {timeout:g} seconds. Send it again."
        raise ApiError(408, message, code="upload_timeout") from None
    return data


def json_object(data: bytearray) -> Json:
    if len(data) > MAX_BODY_BYTES:
        _require_small(len(_IMAGE_DATA.sub(b"", data) if _IMAGE_KEY.search(data) else data), MAX_BODY_BYTES)
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    may_be_deep = data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH  # Spares a walk over a million token ids.
    if not isinstance(fields, dict) or (may_be_deep and is_nested_deeper(fields, MAX_JSON_DEPTH)):
        message = f"The body must be a JSON object, nested no deeper than {MAX_JSON_DEPTH} levels."
        raise ApiError(400, message, code="invalid_json")
    return fields


def _require_small(size: int, limit: int) -> None:
    if size > limit:
        limits = f"{MAX_BODY_BYTES >> 20} MiB, or {MAX_WITH_IMAGES >> 20} MiB with images"
        raise ApiError(413, f"The body is larger than the limit of {limits}. Send less.", code="body_too_large")
