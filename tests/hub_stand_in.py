"""A stand-in for the Hugging Face Hub and its CDN on two loopback ports, with faults on request.

The CDN also serves local folders under /files/, as any web server would.
"""

import base64
import hashlib
import json
import re
import secrets
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

TOKEN, READ_TOKEN = "hf_write", "hf_read"
LICENCES = ("mit", "apache-2.0", "cc0-1.0", "cc-by-4.0", "cc-by-nc-4.0", "other", "unknown")
LARGE = (".tar", ".png", ".parquet")
GATE = "Access to this dataset is restricted. Ask for access on its page."


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    git_hash: str = "sha1"
    commits: dict = field(default_factory=dict)  # For each commit, its files: path -> (content, whether it is large).
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    history: list = field(default_factory=list)  # Branch, commit and number of operations.

    def files(self, revision="main"):
        return self.commits[self.commit_of(revision)]

    def commit_of(self, revision):
        return self.branches.get(revision) or self.tags.get(revision, revision)

    def commit(self, changes, branch="main"):
        files = dict(self.files(branch)) if branch in self.branches else {}
        for path, content in changes.items():
            if content is None:
                files = {name: file for name, file in files.items() if name != path and not name.startswith(path + "/")}
            else:
                files[path] = content if isinstance(content, tuple) else (content, path.endswith((".tar", ".parquet")))
        sha = secrets.token_hex(
            hashlib.new(self.git_hash).digest_size
        )  # Clients cache files by commit, also from one test to the next.
        self.commits[sha], self.branches[branch] = files, sha
        self.history.append((branch, sha, len(changes)))
        return sha


@dataclass
class Fault:
    """`action` is a status, a function to call first, or ("cut", bytes); a dict of headers, for a 429 with them;
    or "lose answer", "ignore range", "gateway page", "hang", or ("no length", bytes or None).
    """

    pattern: str
    action: object
    times: int
    after: int


@dataclass
class Seen:
    line: str
    on_cdn: bool
    token: str | None
    sent: int = 0
    received: int = 0
    proxy_login: str | None = None


class Hub:
    def __init__(self, delay=0.0, bytes_a_second=None):
        self.repos, self.blobs, self.faults, self.seen = {}, {}, [], []
        self.reset()
        self.signature = 0  # Addresses with an older one have expired.
        self.delay, self._rate, self._free_at = delay, bytes_a_second, 0.0
        self.lock = threading.RLock()
        self.url, self.cdn = self._serve(False), self._serve(True)

    def reset(self):
        for each in (self.repos, self.blobs, self.faults, self.seen):
            each.clear()
        self.missing_status = 404  # S3 and CloudFront answer 403.
        self.most_in_a_folder = 10_000
        self.checks_hashes = True  # Xet takes the client's word.
        self.git_hash = "sha1"  # Or "sha256", which names commits and small files with 64 digits.
        self.commits_left = None  # The hourly quota. Commits that are refused as out of date count too.
        self.seconds_a_commit = 0.0

    def _serve(self, on_cdn):
        handler = type("Handler", (_Handler,), {"hub": self, "on_cdn": on_cdn})
        server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 128, "handle_error": lambda *_: None})
        running = server(("127.0.0.1", 0), handler)
        threading.Thread(target=running.serve_forever, daemon=True).start()
        # Clients tell the CDN from the Hub by its host name.
        return f"http://{'localhost' if on_cdn else '127.0.0.1'}:{running.server_port}"

    def fail(self, pattern, action, times=1, after=0):
        self.faults.append(Fault(pattern, action, times, after))

    def requests(self, pattern):
        return [each for each in self.seen if re.search(pattern, each.line)]

    def put(self, repo_id, folder):
        """A repo that somebody made with other tools."""
        repo = self.repos[repo_id] = Repo()
        repo.commit(
            {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
        )
        return repo

    def address(self, folder):
        return f"{self.cdn}/files{folder}"

    def oid(self, content):
        with self.lock:
            if (oid := self.blobs.get(id(content))) is None:
                oid = hashlib.sha256(content).hexdigest()
                self.blobs[oid], self.blobs[id(content)] = content, oid
                self.blobs[oid, id(content)] = content  # Keeps the id from being used again.
            return oid

    def throttle(self, size):
        """All connections share one link."""
        if self._rate:
            with self.lock:
                self._free_at = max(self._free_at, time.monotonic() - 0.002) + size / self._rate
                due = self._free_at
            time.sleep(max(due - time.monotonic(), 0))


def _blob_id(content, git_hash="sha1"):
    return hashlib.new(git_hash, b"blob %d\0" % len(content) + content).hexdigest()


def _card_errors(text):
    front = re.match(r"---\n(.*?\n)---", text, re.DOTALL)
    metadata = yaml.safe_load(front[1]) if front else {}
    errors = []
    if metadata.get("license", "mit") not in LICENCES:
        errors.append(f'"license" must be one of {list(LICENCES)}')
    if not isinstance(metadata.get("pretty_name", ""), str):
        errors.append('"pretty_name" must be a string')
    if not re.fullmatch(r"LICENSE(\.md)?|https?://.*", metadata.get("license_link", "LICENSE")):
        errors.append('"license_link" must be LICENSE, LICENSE.md or a URL')
    return [{"message": error} for error in errors]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_one(self):
        hub, parts = self.hub, urlsplit(self.path)
        self.body = self.receive(int(self.headers.get("Content-Length", 0)))
        self.query, self.action = parse_qs(parts.query), None
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        self.seen = Seen(f"{self.command} {parts.path}", self.on_cdn, self.token)
        self.seen.received = len(self.body)
        self.seen.proxy_login = self.headers.get("Proxy-Authorization")
        with hub.lock:
            hub.seen.append(self.seen)
            for fault in hub.faults:
                if fault.times and re.search(fault.pattern, self.seen.line):
                    fault.after -= 1
                    if fault.after < 0:
                        fault.times, self.action = fault.times - 1, fault.action
                        break
        time.sleep(hub.delay)
        if callable(self.action):
            self.action()
        if isinstance(self.action, int):
            return self.answer(self.action, {"error": "injected"}, {"Retry-After": "0"})
        if isinstance(self.action, dict):
            return self.answer(429, {"error": "You have exceeded your quota."}, self.action)
        if self.action == "gateway page":
            return self.answer(502, b"<html>Bad gateway</html>")
        if self.action == "hang":
            return self.rfile.read(1)  # Until the client gives up.
        return self.serve_cdn(unquote(parts.path)) if self.on_cdn else self.serve_hub(parts.path)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = handle_one

    def receive(self, size):
        chunks = []
        for at in range(0, size, 1 << 16):
            chunks.append(self.rfile.read(min(size - at, 1 << 16)))
            self.hub.throttle(len(chunks[-1]))
        return b"".join(chunks)

    def answer(self, status, content=b"", headers=None):
        if self.action == "lose answer":
            return self.hang_up()
        content = content if isinstance(content, (bytes, memoryview)) else json.dumps(content).encode()
        self.send_response(status)
        kind, cut = self.action if isinstance(self.action, tuple) else (None, len(content))
        usual = {} if kind == "no length" else {"Content-Length": len(content)}
        usual |= {} if self.on_cdn else {"RateLimit": '"api";r=499;t=280'}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        sent = memoryview(content)[: 0 if self.command == "HEAD" else cut]
        for at in range(0, len(sent), 1 << 16):
            self.hub.throttle(len(chunk := sent[at : at + (1 << 16)]))
            self.seen.sent += len(chunk)
            self.wfile.write(chunk)
        return self.hang_up() if kind == "no length" or cut < len(content) else None

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def refuse(self, status, code, message=None):
        return self.answer(status, {"error": code}, {"X-Error-Code": code, "X-Error-Message": message or code})

    def send_file(self, content, headers):
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not span or self.action == "ignore range":
            return self.answer(200, content, headers)
        start, end = int(span[1]), min(int(span[2] or len(content)) + 1, len(content))
        if start >= len(content):
            return self.answer(416)
        return self.answer(
            206, memoryview(content)[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}
        )

    def serve_cdn(self, path):
        hub, oid = self.hub, path.rpartition("/")[2]
        if path.startswith(("/v1/xorbs", "/v1/shards")):  # Xet's chunks are taken, but not put together.
            return self.answer(200, {"was_inserted": True, "result": 1})
        if path.startswith(("/v1/", "/v2/")):
            return self.answer(404)
        if path.startswith("/files/"):
            file = Path(path.removeprefix("/files"))
            return (
                self.send_file(file.read_bytes(), {"ETag": f'"{file.stat().st_mtime_ns}"'})
                if file.is_file()
                else self.answer(hub.missing_status)
            )
        if self.command == "PUT":
            if not hub.checks_hashes:
                hub.blobs[oid] = self.body
                return self.answer(200)
            return self.answer(200 if hub.oid(self.body) == oid else 400)
        if self.query.get("signature") != [str(hub.signature)]:
            return self.answer(403)
        return self.send_file(hub.blobs[oid], {"ETag": f'"{oid}"'})

    def serve_hub(self, path):
        hub = self.hub
        if path == "/api/validate-yaml":
            errors = _card_errors(json.loads(self.body)["content"])
            return self.answer(400 if errors else 200, {"errors": errors, "warnings": []})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        found = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git/info/lfs/objects)?(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?", path
        )
        repo = found and hub.repos.get(found[1])
        if not repo or (repo.private and self.token not in (TOKEN, READ_TOKEN)):
            return self.refuse(404 if self.token else 401, "RepoNotFound")
        verb, revision, name = found[2] or "revision", unquote(found[3] or "main"), unquote(found[4] or "")
        if verb in ("preupload", "batch", "commit", "branch", "tag") and self.token != TOKEN:
            return self.refuse(403, "Forbidden")
        if verb == "resolve" and repo.gated:
            return self.refuse(403, "GatedRepo", GATE)
        if verb == "branch":
            repo.branches.setdefault(revision, repo.branches["main"])
            return self.answer(200, {})
        if (sha := repo.commit_of(revision)) not in repo.commits:
            return self.refuse(404, "RevisionNotFound")
        self.repo_id, self.repo, self.revision, self.sha, self.files = found[1], repo, revision, sha, repo.commits[sha]
        route = getattr(self, "route_" + verb.replace("-", "_"), None)
        return route(name) if route else self.refuse(404, "EntryNotFound")

    def create(self, asked):
        repo_id = f"{asked['organization']}/{asked['name']}"
        if self.token != TOKEN or asked["organization"] != "user":
            return self.refuse(403, "Forbidden")
        repo = Repo(asked.get("visibility") == "private" or bool(asked.get("private")), git_hash=self.hub.git_hash)
        repo.commit({".gitattributes": b"*.tar filter=lfs\n"})
        status = 200 if self.hub.repos.setdefault(repo_id, repo) is repo else 409
        return self.answer(status, {"url": f"{self.hub.url}/datasets/{repo_id}"})

    def blob_id(self, content):
        return _blob_id(content) if self.repo.git_hash == "sha1" else _blob_id(content, self.repo.git_hash)

    def described(self, path):
        if path not in self.files:
            return {"type": "directory", "path": path, "oid": "0" * 40}
        content, large = self.files[path]
        record = {
            "type": "file",
            "path": path,
            "size": len(content),
            "oid": self.blob_id(self.hub.oid(content).encode() if large else content),
        }
        return record | (
            {"lfs": {"oid": self.hub.oid(content), "size": len(content), "pointerSize": 130}} if large else {}
        )

    def paths(self):
        return sorted({*self.files, *(str(parent) for path in self.files for parent in Path(path).parents[:-1])})

    def route_revision(self, _):
        siblings = [{"rfilename": path} for path in self.files]
        return self.answer(
            200, {"id": self.repo_id, "sha": self.sha, "private": self.repo.private, "siblings": siblings}
        )

    def route_refs(self, _):
        def listed(kind, refs):
            return [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": sha} for name, sha in refs.items()]

        branches, tags = listed("heads", self.repo.branches), listed("tags", self.repo.tags)
        return self.answer(200, {"branches": branches, "converts": [], "tags": tags})

    def route_tag(self, _):
        if self.command == "DELETE":
            return (
                self.answer(200, {}) if self.repo.tags.pop(self.revision, 0) else self.refuse(404, "RevisionNotFound")
            )
        name = json.loads(self.body)["tag"]
        if name in self.repo.tags:
            return self.answer(409, {"error": "Tag reference exists already"})
        self.repo.tags[name] = self.sha
        return self.answer(200, {})

    def route_tree(self, folder):
        deep, prefix = (
            self.query.get("recursive", [""])[0].lower() in ("true", "1"),
            folder and folder.rstrip("/") + "/",
        )
        inside = [path for path in self.paths() if path.startswith(prefix) and (deep or "/" not in path[len(prefix) :])]
        return self.answer(200, list(map(self.described, inside))) if inside else self.refuse(404, "EntryNotFound")

    def route_paths_info(self, _):
        asked = parse_qs(self.body.decode()).get("paths", [])
        return self.answer(200, [self.described(path) for path in self.paths() if path in asked])

    def route_resolve(self, path):
        if path not in self.files:
            return self.refuse(404, "EntryNotFound")
        (content, large), headers = self.files[path], {"X-Repo-Commit": self.sha}
        if not large:
            return self.send_file(content, headers | {"ETag": f'"{self.blob_id(content)}"'})
        oid = self.hub.oid(content)
        location = f"{self.hub.cdn}/blobs/{oid}?signature={self.hub.signature}"
        headers |= {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": len(content)}
        if "xet-fileinfo" in self.headers.get("Accept", ""):
            return self.answer(200, {"hash": oid, "size": len(content)}, headers)
        return self.answer(302, b"", headers | {"Location": location})

    def route_preupload(self, _):
        """The client leaves a file out of its commit if `oid` says that the path has that content already."""
        files = []
        for each in json.loads(self.body)["files"]:
            path = each["path"]
            file = {"path": path, "uploadMode": "lfs" if path.endswith(LARGE) else "regular", "shouldIgnore": False}
            if path in self.files:
                stored = self.described(path)
                file["oid"] = stored.get("lfs", stored)["oid"]
            files.append(file)
        return self.answer(200, {"files": files})

    def route_xet_write_token(self, _):
        return self.answer(200, {"casUrl": self.hub.cdn, "exp": int(time.time()) + 3600, "accessToken": "xet"})

    def route_batch(self, _):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.hub.blobs:
                each["actions"] = {"upload": {"href": f"{self.hub.cdn}/blobs/{each['oid']}"}}
        return self.answer(200, {"transfer": "basic", "objects": objects})

    def route_commit(self, _):
        """A copy on the server arrives as a large file whose content the Hub has already."""
        if self.revision not in self.repo.branches:
            return self.answer(400, {"error": "Only a branch takes commits."})
        with self.hub.lock:
            if self.hub.commits_left == 0:
                return self.answer(429, {"error": "Too many commits in this hour."}, {"Retry-After": "3300"})
            if self.hub.commits_left is not None:
                self.hub.commits_left -= 1
        time.sleep(self.hub.seconds_a_commit)
        header, *operations = map(json.loads, self.body.splitlines())
        changes = {}
        for each in operations:
            kind, value = each["key"], each["value"]
            if kind == "deletedFile" and value["path"] not in self.files:
                return self.refuse(404, "EntryNotFound")
            if kind == "lfsFile" and value["oid"] not in self.hub.blobs:
                return self.answer(400, {"error": f"{value['path']} was not uploaded."})
            content = (base64.b64decode(value["content"]), False) if kind == "file" else None
            changes[value["path"].rstrip("/")] = (self.hub.blobs[value["oid"]], True) if kind == "lfsFile" else content
        after = [path for path, content in (self.files | changes).items() if content]
        if max(Counter(path.rpartition("/")[0] for path in after).values()) > self.hub.most_in_a_folder:
            return self.answer(400, {"error": "Too many files per directory."})
        with self.hub.lock:
            if header["value"].get("parentCommit") not in (None, self.repo.branches[self.revision]):
                return self.answer(412, {"error": "A commit has happened since."})
            sha = self.repo.commit(changes, self.revision)
        return self.answer(200, {"commitOid": sha, "commitUrl": f"{self.hub.url}/datasets/{self.repo_id}/commit/{sha}"})


def environment(url, home):
    """What keeps the real clients on loopback. It must be set before they are imported."""
    return {
        "HF_ENDPOINT": url,
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


# With these, the real Xet client takes every address from the stand-in, and its own retries are quick.
XET_ENVIRONMENT = {
    "HF_HUB_DISABLE_XET": "0",
    "NO_PROXY": "*",
    "HF_XET_TELEMETRY_ENABLED": "0",
    "HF_XET_CLIENT_RETRY_BASE_DELAY": "10ms",
    "HF_XET_CLIENT_SHARD_API_VERSION": "1",
    "HF_XET_CLIENT_LEGACY_DIRECT_XORB_UPLOAD": "true",
}
