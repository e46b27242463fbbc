"""A folder of checked entries, each in a file of its own that ends in its checksum."""

import contextlib
import os
from typing import IO, Any

import xxhash

from .local import LocalFile

_SEAL_BYTES = 8


class Entries:
    """A torn or damaged entry is a miss. No failure to read or write one is an error."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _path(self, key: str) -> str:
        name = xxhash.xxh3_128_hexdigest(key.encode(errors="surrogatepass"))
        return f"{self.folder}/{name[:2]}/{name[2:]}"

    def _admit(self, size: int) -> bool:
        """Whether so many more bytes may be written."""
        return True

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            file = LocalFile.open(path)
            stored = memoryview(file.read(0, file.size))
        except OSError:
            return None
        body, seal = stored[:-_SEAL_BYTES], stored[-_SEAL_BYTES:]
        return body if _seal(path, body) == seal else None

    def put(self, key: str, *parts: Any) -> bool:
        """Tells whether the entry was written. Processes that race here write the same bytes."""
        path = self._path(key)
        try:
            with self._create(path, sum(map(len, parts)) + _SEAL_BYTES) as file:
                file.writelines([*parts, _seal(path, *parts)])
        except OSError:
            return False
        return True

    def _create(self, path: str, size: int) -> IO[bytes]:
        old_size = os.path.getsize(path) if os.path.exists(path) else 0
        if size > old_size and not self._admit(size - old_size):
            raise OSError("The cache is full.")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "wb")

    def remove(self, key: str) -> bool:
        """Remove an entry that has a file of its own, and tell whether there was one."""
        try:
            os.unlink(self._path(key))
        except OSError:
            return False
        return True

    def get_file(self, key: str) -> LocalFile | None:
        """An entry that is too large for memory, such as a tar. All of it is checked now."""
        expected = self.get(f"{key} digest")
        if expected is None:
            return None
        digest = xxhash.xxh3_64()
        try:
            file = LocalFile.open(self._path(key))
            for chunk in file.chunks(0, file.size):
                digest.update(chunk)
        except OSError:
            return None
        return file if digest.digest() == expected else None

    def put_file(self, key: str, source: LocalFile) -> None:
        digest = xxhash.xxh3_64()
        with contextlib.suppress(OSError):
            self.remove(key)  # Somebody may be reading the old file.
            with self._create(self._path(key), source.size) as file:
                for chunk in source.chunks(0, source.size):
                    digest.update(chunk)
                    file.write(chunk)
            self.put(f"{key} digest", digest.digest())


def _seal(path: str, *parts: Any) -> bytes:
    """The entry's name is hashed too, so an entry under another name is a miss."""
    digest = xxhash.xxh3_64(os.path.basename(path).encode())
    for part in parts:
        digest.update(part)
    return digest.digest()
