"""The loading script for datasets 3.x. It has a branch of its own, since later releases refuse a repo with a script."""

from ..errors import ConflictError
from ..storage.hub_branch import Branch, small_file

BRANCH = "script"
_SCRIPT = '''"""The loading script for datasets 3.x. It needs the package pose-shards."""

from pose_shards_builder.loading import builder


class PoseShards(builder.ShardBuilder):
    REVISION = {revision!r}
'''


def publish_script(data: Branch, dry_run: bool) -> dict[str, int]:
    """Put the script for the shards on `data` there. Returns the size of the file, if it had to be sent."""
    branch = Branch(data.repo_id, BRANCH, data.token)
    path = data.repo_id.partition("/")[2] + ".py"
    script = _SCRIPT.format(revision=data.name).encode()
    sent = {f"{path} (on the branch {BRANCH})": len(script)}
    if not dry_run:
        branch.prepare(private=False)
    for attempt in range(2):  # The second look also finds a commit whose answer got lost.
        parent = branch.latest_commit()
        stored = branch.files(parent).get(path) if parent else None
        if stored and stored.has_content(script):
            return sent if attempt else {}
        if dry_run:
            return sent
        [file] = branch.upload([small_file(path, script)])
        if branch.commit(str(parent), {path: file}, "Add the loading script for datasets 3.x"):
            return sent
    raise ConflictError(f"Somebody else keeps committing to the branch {BRANCH} of {data.repo_id}. Run again.")


def loading_lines(repo_id: str) -> str:
    return (
        "# datasets 3.x, with pose-shards installed:\n"
        f'ds = datasets.load_dataset("{repo_id}", revision="{BRANCH}", trust_remote_code=True)'
    )
