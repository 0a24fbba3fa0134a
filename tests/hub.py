"""A stand-in for the Hugging Face Hub on loopback, written from what huggingface_hub's own source sends and expects.

It has models, branches, private repositories, commits, and Git LFS in one part or several. It has no Xet storage.
"""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import yaml
from huggingface_hub import HfApi, constants, file_download, hf_api

TOKEN, USER = "hf_stand_in", "ada"
PART_BYTES = 100_000
REPO = r"([\w.-]+/[\w.-]+)"


class Refused(Exception):
    def __init__(self, status, code=None):
        self.status, self.headers = status, {"X-Error-Code": code} if code else {}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(path):
    return path.endswith((".safetensors", ".so", ".enc", ".pt", ".zip"))


class Hub:
    def __init__(self, home, monkeypatch):
        self.repos, self.objects, self.parts = {}, {}, {}
        self.requests, self.downloaded, self.before_commit = [], [], lambda: None
        self.lists_only_branches = False  # as some mirrors do
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub, self.url = self, f"http://127.0.0.1:{self._server.server_port}"
        for name, value in {"HF_ENDPOINT": self.url, "HF_HOME": home, "HF_HUB_CACHE": home / "hub"}.items():
            monkeypatch.setenv(name, str(value))
            monkeypatch.setattr(constants, name.replace("HF_ENDPOINT", "ENDPOINT"), str(value))
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # the client's 0.x has a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        monkeypatch.setenv("HF_TOKEN", TOKEN)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def put(self, repo_id, folder):
        """Returns the commit."""
        HfApi().create_repo(repo_id, exist_ok=True)
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.record(self.repos[repo_id], "main", files)

    def files(self, repo_id, revision="main"):
        repo = self.repos[repo_id]
        return repo.commits[repo.refs[revision]]

    def record(self, repo, branch, files):
        commit = repo.refs[branch] = hashlib.sha1(f"{id(repo)} {len(repo.commits)}".encode()).hexdigest()
        repo.commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        self.hub, self.reply_headers = self.server.hub, {}
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command.replace('HEAD', 'GET')} {urlsplit(self.path).path}"
        self.hub.requests.append(request)
        try:
            route, found = next(((each, m) for p, each in ROUTES.items() if (m := re.fullmatch(p, request))), (0, 0))
            if not route:
                raise Refused(404)
            status, answer = 200, route(self, *(each and unquote(each) for each in found.groups()))
        except Refused as refusal:
            status, answer = refusal.status, {"error": f"status {refusal.status}", "url": getattr(self, "url", None)}
            self.reply_headers |= refusal.headers
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (self.reply_headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def authorize(self):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Refused(401, "RepoNotFound")

    def open(self, repo_id, revision=None):
        if (repo := self.hub.repos.get(repo_id)) is None:
            raise Refused(404, "RepoNotFound")
        if repo.private or self.command == "POST":
            self.authorize()
        if (commit := repo.refs.get(revision or "main", revision)) not in repo.commits:
            raise Refused(404, "RevisionNotFound")
        self.reply_headers["X-Repo-Commit"] = commit
        return repo, commit, repo.commits[commit]

    def create(self):
        self.authorize()
        asked = json.loads(self.body)
        self.url = f"{self.hub.url}/{(repo_id := (asked['organization'] or USER) + '/' + asked['name'])}"
        if repo_id in self.hub.repos:
            raise Refused(409)
        private = asked.get("private") or asked.get("visibility") == "private"
        self.hub.repos[repo_id] = repo = SimpleNamespace(private=private, refs={}, commits={})
        self.hub.record(repo, "main", {".gitattributes": b""})
        return {"url": self.url}

    def branch(self, repo_id, name):
        repo, commit, _ = self.open(repo_id)
        if name in repo.refs:
            raise Refused(409)
        repo.refs[name] = commit
        return {}

    def listing(self, repo_id, revision):
        if self.hub.lists_only_branches and re.fullmatch("[0-9a-f]{40}", revision or ""):
            raise Refused(404)
        return self.open(repo_id, revision)

    def info(self, repo_id, revision):
        repo, commit, files = self.listing(repo_id, revision)
        return {"id": repo_id, "sha": commit, "private": repo.private, "siblings": [{"rfilename": n} for n in files]}

    def tree(self, repo_id, revision):
        files = self.listing(repo_id, revision)[2].items()
        return [{"type": "file", "path": path, "size": len(data), "oid": git_oid(data)} for path, data in files]

    def resolve(self, repo_id, revision, path):
        if (data := self.open(repo_id, revision)[2].get(path)) is None:
            raise Refused(404, "EntryNotFound")
        self.reply_headers["ETag"] = f'"{sha256(data) if is_large(path) else git_oid(data)}"'
        self.hub.downloaded += [f"{repo_id}/{path}"] * (self.command == "GET")
        return data

    def validate_card(self):
        assert isinstance(yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1]), dict)
        return {}

    def preupload(self, repo_id, revision):
        self.open(repo_id, revision)
        modes = {
            file["path"]: "lfs" if is_large(file["path"]) else "regular" for file in json.loads(self.body)["files"]
        }
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def batch(self, repo_id):
        self.open(repo_id)
        objects = json.loads(self.body)["objects"]
        for missing in (each for each in objects if each["oid"] not in self.hub.objects):
            href, count = f"{self.hub.url}/lfs/{missing['oid']}", -(-missing["size"] // PART_BYTES)
            header = {"chunk_size": str(PART_BYTES)} | {str(part): f"{href}/{part}" for part in range(1, count + 1)}
            missing["actions"] = {"upload": {"href": href, "header": header if count > 1 else {}}}
        return {"transfer": "multipart", "objects": objects}

    def upload(self, oid, part):
        if part is None:
            return self.store(oid, self.body)
        self.hub.parts[etag := sha256(self.body)] = self.body
        self.reply_headers["ETag"] = etag
        return {}

    def complete(self, oid):
        return self.store(oid, b"".join(self.hub.parts[part["etag"]] for part in json.loads(self.body)["parts"]))

    def store(self, oid, data):
        if sha256(data) != oid:
            raise Refused(400)
        self.hub.objects[oid] = data
        return {}

    def commit(self, repo_id, branch):
        self.hub.before_commit()
        repo, parent, files = self.open(repo_id, branch)
        files = dict(files)
        for kind, value in (json.loads(line).values() for line in self.body.splitlines()):
            if kind == "header" and value.get("parentCommit", parent) != parent:
                raise Refused(412)
            if kind == "deletedFile" and files.pop(value["path"], None) is None:
                raise Refused(404, "EntryNotFound")
            if kind in ("file", "lfsFile"):
                data = base64.b64decode(value["content"]) if kind == "file" else self.hub.objects[value["oid"]]
                files[value["path"]] = data
        commit = self.hub.record(repo, branch, files)
        return {"commitOid": commit, "commitUrl": f"{self.hub.url}/{repo_id}/commit/{commit}"}


ROUTES = {
    "POST /api/repos/create": _Handler.create,
    "POST /api/validate-yaml": _Handler.validate_card,
    f"POST /api/models/{REPO}/branch/(.+)": _Handler.branch,
    f"POST /api/models/{REPO}/preupload/(.+)": _Handler.preupload,
    f"POST /api/models/{REPO}/commit/(.+)": _Handler.commit,
    rf"POST /{REPO}\.git/info/lfs/objects/batch": _Handler.batch,
    r"PUT /lfs/(\w+)(?:/(\d+))?": _Handler.upload,
    r"POST /lfs/(\w+)": _Handler.complete,
    f"GET /api/models/{REPO}(?:/revision/(.+))?": _Handler.info,
    f"GET /api/models/{REPO}/tree/([^/]+)": _Handler.tree,
    f"GET /{REPO}/resolve/([^/]+)/(.+)": _Handler.resolve,
}
