"""A stand-in for the hub's data sets on loopback, with the routes and headers that its client expects."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 3  # entries of a listing
TOKEN = "hf_letmein"
API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.commits, self.blobs = {}, {}, {}
        self.gated, self.moved, self.broken = set(), {}, set()
        self.requests, self.fetched = [], []

    def push(self, name, files, revision="main"):
        """Returns the commit."""
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions.setdefault(name, {}).update({revision: commit, commit: commit})
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        if url.path.startswith("/cdn/"):
            path, content = hub.blobs[url.path]
            hub.fetched += [path] * (self.command == "GET")
            return self.answer(200, content)
        if not (match := API.fullmatch(url.path) or FILE.fullmatch(url.path)):
            return self.answer(404)
        name, route, revision = match[1], match[2], unquote(match[3] or "main")
        if name in hub.moved:
            return self.answer(307, Location=self.path.replace(name, hub.moved[name]))
        if name in hub.broken:
            return self.answer(500)
        if name not in hub.revisions:
            return self.answer(401, X_Error_Code="RepoNotFound")
        if not (commit := hub.revisions[name].get(revision)):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if route == "resolve":
            return self.resolve(name, commit, unquote(match[4]))
        if route == "tree":
            return self.tree(commit, url)
        return self.answer(200, json.dumps({"id": name, "sha": commit}).encode())

    do_HEAD = do_GET

    def tree(self, commit, url):
        files = self.server.commits[commit]
        entries = [{"type": "file", "path": path, "size": len(files[path]), "oid": "0"} for path in files]
        entries += [
            {"type": "directory", "path": path.split("/")[0], "oid": "0"} for path in files if "/" in path
        ]
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        following = f'<{self.server.url}{url.path}?cursor={start + PAGE}>; rel="next"'
        more = {"Link": following} if entries[start + PAGE :] else {}
        self.answer(200, json.dumps(entries[start : start + PAGE]).encode(), **more)

    def resolve(self, name, commit, path):
        hub = self.server
        if name in hub.gated and path != "README.md" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, X_Error_Code="GatedRepo")
        if (content := hub.commits[commit].get(path)) is None:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        etag = hashlib.sha256(content).hexdigest()
        hub.blobs[blob := f"/cdn/{etag}/{quote(path)}"] = path, content
        # The client takes a redirect to another host for one to the hub's storage.
        place = f"http://localhost:{hub.server_port}{blob}"
        linked = {"X_Linked_Etag": f'"{etag}"', "X_Linked_Size": len(content)}
        return self.answer(302, Location=place, X_Repo_Commit=commit, **linked)


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
