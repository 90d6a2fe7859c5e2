"""A small model hub for tests, which counts what it serves and can refuse.

    python mock_hub.py FOLDER [--host 127.0.0.1] [--port 0]

It prints its address, for HF_ENDPOINT. Each FOLDER/OWNER/NAME is a repository, whose `main` and
`v1` follow its files. One with a file `.gated` wants that file's text as the token.

    GET  /_counts  {"bytes": N, "requests": N, "refused": N, "files": {"OWNER/NAME/FILE": bytes}}
    POST /_refuse  {"status": 429, "times": 2, "match": "part of a path", "retry_after": "1"}
                   Only "status" is needed; without "times" it lasts. {} ends the refusal.
"""

import argparse
import functools
import hashlib
import json
import re
import socket
import socketserver
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

REPOSITORY = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
ROUTES = {
    "info": rf"/api/models/{REPOSITORY}(/revision/(?P<revision>[^/]+))?",
    "tree": rf"/api/models/{REPOSITORY}/tree/(?P<revision>[^/]+)/?(?P<path>.*)",
    "file": rf"/{REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
}


@functools.cache
def _digest(path: Path, _changed: int, _size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


def digest(path: Path) -> str:
    status = path.stat()
    return _digest(path, status.st_mtime_ns, status.st_size)


class MockHub(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, folder: Path, host: str = "127.0.0.1", port: int = 0) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), Handler)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        self.folder = folder
        self.lock = threading.Lock()
        self.served: Counter[str] = Counter()
        self.requests = 0
        self.refused = 0
        self.refusal: dict[str, Any] = {}

    def counts(self) -> dict[str, Any]:
        with self.lock:
            totals = {"requests": self.requests, "refused": self.refused}
            return {"bytes": self.served.total(), **totals, "files": dict(self.served)}

    def admit(self, path: str) -> dict[str, Any] | None:
        """Counts a request, and gives the refusal that it meets."""
        with self.lock:
            self.requests += 1
            rule = self.refusal
            if not rule or rule.get("times") == 0 or rule.get("match", "") not in path:
                return None
            if "times" in rule:
                rule["times"] -= 1
            self.refused += 1
            return rule


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MockHub

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def start(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, body: Any, status: int = 200, headers: dict[str, str] | None = None) -> None:
        data = json.dumps(body).encode()
        self.start(status, len(data), {"Content-Type": "application/json", **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(data)

    def fail(self, status: int, code: str, headers: dict[str, str] | None = None) -> None:
        self.answer({"error": code}, status, {"X-Error-Code": code, **(headers or {})})

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/_refuse":
            return self.fail(404, "NoRoute")
        self.server.refusal = json.loads(body)
        self.answer({})

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        if path == "/_counts":
            return self.answer(self.server.counts())
        if rule := self.server.admit(path):
            wait = {"Retry-After": str(rule["retry_after"])} if "retry_after" in rule else {}
            code = {401: "GatedRepo", 404: "RepoNotFound"}.get(rule["status"], "Refused")
            return self.fail(rule["status"], code, wait)
        for route, pattern in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                return self.repository(route, match)
        self.fail(404, "NoRoute")

    do_HEAD = do_GET

    def repository(self, route: str, match: re.Match[str]) -> None:
        root = self.server.folder / match["id"]
        if not root.is_dir():
            return self.fail(404, "RepoNotFound")
        gate = root / ".gated"
        paths = sorted(path for path in root.rglob("*") if path.is_file() and path != gate)
        files = {str(path.relative_to(root)): path for path in paths}
        commit = hashlib.sha1(repr([(n, digest(p)) for n, p in files.items()]).encode()).hexdigest()
        if match["revision"] not in (None, "main", "v1", commit):
            return self.fail(404, "RevisionNotFound")
        if route == "info":
            siblings = [{"rfilename": n, "size": p.stat().st_size} for n, p in files.items()]
            return self.answer({"id": match["id"], "sha": commit, "siblings": siblings})
        if route == "tree":
            return self.tree(files, match["path"])
        # As on the real hub, a gated model lists its files to anyone.
        if gate.exists() and self.headers["Authorization"] != f"Bearer {gate.read_text().strip()}":
            return self.fail(401, "GatedRepo")
        if match["path"] not in files:
            return self.fail(404, "EntryNotFound", {"X-Repo-Commit": commit})
        self.file(f"{match['id']}/{match['path']}", files[match["path"]], commit)

    def tree(self, files: dict[str, Path], folder: str) -> None:
        prefix = f"{folder}/" if folder else ""
        recursive = "recursive=true" in self.path.lower()
        entries = [
            {"type": "file", "path": name, "size": path.stat().st_size, "oid": digest(path)}
            for name, path in files.items()
            if name.startswith(prefix) and (recursive or "/" not in name[len(prefix) :])
        ]
        if folder and not entries:
            return self.fail(404, "EntryNotFound")
        self.answer(entries)

    def file(self, name: str, path: Path, commit: str) -> None:
        size = path.stat().st_size
        headers = {"ETag": f'"{digest(path)}"', "X-Repo-Commit": commit}
        first, end = 0, size
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, end = int(part[1]), min(size, int(part[2] or size) + 1)
            if first >= end:
                return self.fail(416, "BadRange")
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{size}"
        self.start(206 if part else 200, end - first, headers)
        if self.command == "HEAD" or first == end:
            return
        # Counted first, so that a client that has finished never sees a short count.
        with self.server.lock:
            self.server.served[name] += end - first
        with path.open("rb") as file:
            self.connection.sendfile(file, first, end - first)


def main() -> None:
    parser = argparse.ArgumentParser(description="A small model hub for tests.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    options = parser.parse_args()
    with MockHub(options.folder, options.host, options.port) as hub:
        print(hub.url, flush=True)
        hub.serve_forever()


if __name__ == "__main__":
    main()
