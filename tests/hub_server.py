"""A stand-in for the Hub on loopback, with the routes that its clients use to upload and download."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_standin"
USER = "someone"


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})

    def sha(self, revision="main"):
        return list(self.commits)[-1] if revision == "main" else revision

    @property
    def files(self):
        return self.commits[self.sha()]

    def commit(self, changes):
        files = self.files | changes
        self.commits[hashlib.sha1(repr((self.sha(), files)).encode()).hexdigest()] = files
        return self.sha()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # by ("models" or "datasets", id)
        self.requests = 0


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        self.server.requests += 1
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_owner = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(body)) if is_owner else self.reply({"error": "Invalid token"}, 401)
        api = re.fullmatch(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        download = re.fullmatch(r"/(?:(datasets)/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        kind, name, action, revision, file = match.groups() if (match := api or download) else [None] * 5
        repository = self.server.repositories.get((kind or "models", name))
        if repository is None or ((repository.private or action in ("preupload", "commit")) and not is_owner):
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        if (sha := repository.sha(revision or "main")) not in repository.commits:
            return self.reply({"error": "Invalid rev id"}, 404, X_Error_Code="RevisionNotFound")
        files = repository.commits[sha]
        if action == "resolve" and file in files:
            return self.reply(files[file], ETag=hashlib.sha1(files[file]).hexdigest(), X_Repo_Commit=sha)
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": each["path"], **modes} for each in json.loads(body)["files"]]})
        if action == "commit":
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            sha = repository.commit({each["path"]: base64.b64decode(each["content"]) for each in added})
            return self.reply({"commitOid": sha, "commitUrl": f"{self.server.url}/{name}/commit/{sha}"})
        if action == "paths-info":
            return self.reply([each for each in entries(files) if each["path"] in parse_qs(body.decode())["paths"]])
        if action == "tree":
            return self.reply([each for each in entries(files) if each["path"].rpartition("/")[0] == file])
        if action in (None, "revision"):
            siblings = [{"rfilename": each} for each in files]
            return self.reply({"id": name, "sha": sha, "private": repository.private, "siblings": siblings})
        return self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)

    do_GET = do_HEAD = do_POST = route

    def create(self, request):
        kind, name = request.get("type", "model") + "s", f"{request['organization'] or USER}/{request['name']}"
        status = 409 if (kind, name) in self.server.repositories else 200
        self.server.repositories.setdefault((kind, name), Repository(request.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{'datasets/' * (kind == 'datasets')}{name}"}, status)


def entries(files):
    folders = {path.rpartition("/")[0] for path in files} - {""}
    listed = [{"type": "directory", "path": path, "oid": "0"} for path in folders]
    return listed + [{"type": "file", "path": path, "oid": "0", "size": len(data)} for path, data in files.items()]


def files_in(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in Path(folder).iterdir()}
