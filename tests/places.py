"""The three kinds of destination behind one face, so that a test can run on each."""

import json
import urllib.request
import uuid
from pathlib import Path

import pytest

import renders

every_place = pytest.mark.parametrize(
    "place", ["folder", pytest.param("hub", marks=pytest.mark.builder), "bucket"], indirect=True
)
remote_places = pytest.mark.parametrize(
    "place", [pytest.param("hub", marks=pytest.mark.builder), "bucket"], indirect=True
)


class Folder:
    kind = "folder"

    def __init__(self):
        self.url = str(Path(f"set-{uuid.uuid4().hex[:8]}").resolve())

    def another(self):
        return Folder()

    def contents(self):
        return renders.contents(self.url)

    def put(self, path, data):
        if data is not None:
            renders.write(self.url, {path: data})
        else:
            Path(self.url, path).unlink()


class Repo:
    kind = "hub"

    def __init__(self, hub):
        self.hub, self.id = hub, f"user/set-{uuid.uuid4().hex[:8]}"
        self.url = f"hf://datasets/{self.id}"

    def another(self):
        return Repo(self.hub)

    def contents(self):
        repo = self.hub.repos.get(self.id)
        return {path: data for path, (data, _) in repo.files().items()} if repo else {}

    def put(self, path, data):
        self.hub.repos[self.id].commit({path: data})

    @property
    def commits(self):
        """Without the one that makes the repo."""
        return len(self.hub.repos[self.id].history) - 1

    def requests(self):
        """Those since the last call. A large file is read from the CDN, after one HEAD of its path."""
        lines = [each.line for each in self.hub.seen]
        self.hub.seen.clear()
        return lines

    def files_read(self):
        return [line.partition("/resolve/")[2][41:] for line in self.requests() if "/resolve/" in line]


class Bucket:
    kind = "bucket"

    def __init__(self, endpoint, name="sets"):
        import s3fs

        self.endpoint, self.filesystem = endpoint, s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        self.filesystem.call_s3("create_bucket", Bucket=name)
        self.prefix = f"{name}/set-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.prefix}"

    def another(self):
        return Bucket(self.endpoint)

    def contents(self):
        paths = self.filesystem.find(self.prefix)
        found = self.filesystem.cat(paths) if paths else {}
        return {path.removeprefix(self.prefix + "/"): data for path, data in found.items()}

    def put(self, path, data):
        path = f"{self.prefix}/{path}"
        if data is not None:
            self.filesystem.pipe_file(path, data)
        else:
            self.filesystem.rm_file(path)

    def requests(self):
        with urllib.request.urlopen(f"{self.endpoint}/seen") as answer:
            return json.load(answer)

    def let_a_week_pass(self):
        urllib.request.urlopen(f"{self.endpoint}/age?{self.prefix.partition('/')[0]}").close()

    def files_read(self):
        start = f"GET /{self.prefix}/"
        return [line.removeprefix(start) for line in self.requests() if line.startswith(start)]


def tars_among(paths):
    return sorted({path for path in paths if path.endswith(".tar")})
