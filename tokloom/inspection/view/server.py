"""The server. It answers only GET, only under its own host name, and only with the token of its URL.

No address names a file: records and clips are asked for by their numbers. The token is in every link and in
no cookie, which a browser would also send to the machine's other ports.
"""

import base64
import hashlib
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from tokloom.core.errors import TokloomError, UserError, printable
from tokloom.core.terminal import say
from tokloom.inspection.view import details
from tokloom.inspection.view.listing import listing
from tokloom.inspection.view.site import Options, Query, Site
from tokloom.report.rendering import environment
from tokloom.report.tokens import visible

HOST, PORT = "127.0.0.1", 8765  # a browser keeps the marks by port
HOSTS = (HOST, "localhost")
FOLDER = Path(__file__).parent
LONGEST_TEXT = 100_000  # characters
VIEWS: dict[str, Callable[[Site, Query], dict[str, Any]]] = {
    "records": listing,
    "record": details.record,
    "row": details.row,
    "step": details.step,
    "diff": details.diff,
    "change": details.change,
    "marks": lambda site, query: {},
}


def application(site: Site, token: str) -> Starlette:
    script, templates = (FOLDER / "view.js").read_text(encoding="utf-8"), environment(FOLDER)
    templates.filters.update(prose=_prose, visible=visible)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    headers = {
        "Content-Security-Policy": (
            f"default-src 'none'; img-src data:; media-src 'self'; style-src 'unsafe-inline'; "
            f"script-src 'sha256-{digest}'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
        ),
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    one_at_a_time = threading.Lock()  # the stores keep their latest shards

    def page(name: str, query: Query, context: dict[str, Any], status: int = 200) -> Response:
        shared = {"site": site, "query": query, "token": token, "script": script, "view": name}
        return HTMLResponse(templates.get_template(f"{name}.html").render(shared | context), status, headers)

    def answer(request: Request) -> Response:
        # Any port will do, since one that is forwarded through SSH has another.
        if request.headers.get("host", "").partition(":")[0] not in HOSTS:
            return PlainTextResponse(f"Open this page as {HOST} or localhost.", 400, headers)
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
            return PlainTextResponse("Open the whole URL that `tokloom view` printed.", 403, headers)
        name = request.path_params["name"] or "records"
        if name not in (*VIEWS, "sound"):
            return PlainTextResponse("There is no such page.", 404, headers)
        query = Query(f"/{name}".removesuffix("records"), request.query_params)
        with one_at_a_time:
            try:
                if name == "sound":
                    return Response(details.sound(site, query), headers=headers, media_type="audio/wav")
                return page(name, query, VIEWS[name](site, query))
            except (TokloomError, OSError) as error:
                return page(
                    "problem", query, {"problem": str(error)}, 400 if isinstance(error, UserError) else 500
                )
            finally:
                site.unmap()

    return Starlette(routes=[Route("/{name:path}", answer, methods=["GET"])])


def _prose(text: str) -> str:
    """A user's text with its lines."""
    more = f"\n… and {len(text) - LONGEST_TEXT:,} more characters" if len(text) > LONGEST_TEXT else ""
    return printable(text[:LONGEST_TEXT]) + more


def _listening(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((HOST, PORT))
    try:
        return socket.create_server((HOST, port or 0))
    except (OSError, OverflowError) as error:
        raise UserError(
            f"--port {port}: it is taken or not allowed; give another, or leave it out"
        ) from error


def serve(folder: str, options: Options, port: int | None) -> None:
    """Until it is interrupted."""
    with ExitStack() as stack, _listening(port) as listener:
        token = secrets.token_urlsafe(24)
        app = application(Site(folder, options, stack), token)
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=1
        )
        say(f"http://{HOST}:{listener.getsockname()[1]}/?token={token}")
        say("Open this in a browser. Ctrl-C ends it.")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
