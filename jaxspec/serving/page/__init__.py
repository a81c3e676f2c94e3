"""The chat page: its files, and Markdown as HTML that can hold no script and fetch nothing."""

import asyncio
import functools
import html
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from jaxspec.serving.errors import invalid
from jaxspec.serving.fields import Json

MAX_MARKDOWN_CHARACTERS = 200_000  # A longer text is shown as it is.
_LONGEST_COLOURED = 20_000
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    **{"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer", "Cache-Control": "no-cache"},
}
_renderer = ThreadPoolExecutor(1, "jaxspec-markdown")


async def index() -> Response:
    return await file("index.html")


async def file(name: str) -> Response:
    files, kind = {each.name: each for each in resources.files(__name__).iterdir()}, name.rpartition(".")[2]
    if name not in files or kind not in _TYPES:
        raise HTTPException(404)
    return Response(files[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[kind])


async def rendered(fields: Json) -> str:
    if not isinstance(text := fields.get("text"), str):
        raise invalid("text", "text is missing. Give the Markdown as a string.")
    if len(text) > MAX_MARKDOWN_CHARACTERS:
        return f"<pre>{html.escape(text)}</pre>"
    return await asyncio.wrap_future(_renderer.submit(lambda: _markdown().render(text)))


@functools.lru_cache(maxsize=64)  # A growing answer is rendered again and again.
def _coloured(code: str, language: str, _: str) -> str:
    import pygments
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        lexer = get_lexer_by_name(language if len(code) <= _LONGEST_COLOURED else "text", stripnl=False)
    except ClassNotFound:
        return ""
    return pygments.highlight(code, lexer, HtmlFormatter(nowrap=True))


@functools.cache
def _markdown() -> Any:
    from markdown_it import MarkdownIt

    markdown = MarkdownIt("js-default", {"html": False, "breaks": True, "highlight": _coloured}).disable("image")

    def without_style(renderer: Any, tokens: Any, at: int, options: Any, environment: Any) -> str:
        tokens[at].attrs = {"class": str(tokens[at].attrs.get("style", "")).removeprefix("text-align:")}
        return renderer.renderToken(tokens, at, options, environment)

    for cell in ("th_open", "td_open"):
        markdown.add_render_rule(cell, without_style)
    return markdown
