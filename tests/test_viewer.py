"""`pose-shards view`, in a real browser."""

import io
import shutil
import subprocess
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import pose_shards as ps
from pose_shards_builder.read.reader import tables_of
from pose_shards_builder.view.viewer import Viewer

import rigs
from checks import COMMAND

MARKUP = "<img src=x onerror=document.title='ran'> *b*"


@pytest.fixture
def page():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium")
    flags = [
        "--use-angle=swiftshader",
        "--enable-unsafe-swiftshader",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path, args=flags).new_page(
            viewport={"width": 800, "height": 500}
        )
        expect.set_options(timeout=60_000)
        yield page


def test_the_viewer_steps_searches_sorts_and_shows_names_as_text(page):
    def spoil(pose, at, files):
        files["npz.npz"]["kp2d"] += 3 * ((pose, at) == (2, 1))

    rigs.write(
        "shards", rigs.geometry(bones=[(0, 1), (1, 2)]), change=spoil, names=[MARKUP, "walk/1", "run/2"], count=3
    )
    requests = []
    page.on("request", lambda request: requests.append(urlsplit(request.url)))
    with subprocess.Popen(
        [*COMMAND, "view", "shards", "--port", "0", "--no-browser"], stdout=subprocess.PIPE
    ) as server:
        try:
            url = server.stdout.readline().decode().split()[3].rstrip(".")
            page.goto(url)
            expect(page.get_by_text(f"pose_000000  {MARKUP}")).to_be_visible()
            page.get_by_role("button", name="Next").click()
            expect(page.get_by_text("pose_000001  walk/1")).to_be_visible()
            page.get_by_role("textbox").nth(1).fill("ONERROR")
            page.get_by_role("button", name="Search").click()
            expect(page.get_by_text("1 of 3")).to_be_visible()
            page.get_by_role("checkbox").first.check()
            expect(page.get_by_text("at most 4.24 pixels off")).to_be_visible()
            expect(page.get_by_text("pose_000002/v1")).to_be_attached()
            for _ in range(60):  # The cameras' images, which are nearly black, are drawn some time after the text.
                scene = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))[:, :400]
                if is_drawn := (scene.max(-1) < 60).mean() > 0.003:
                    break
                page.wait_for_timeout(500)
        finally:
            server.terminate()
    assert is_drawn
    assert {each.hostname for each in requests if each.scheme.startswith("http")} == {"127.0.0.1"}
    assert page.title() != "ran" and not page.locator("img[src=x]").count()


@pytest.mark.parametrize(
    ("geometry", "nodes"),
    [
        (None, {"/camera_2", "/depth/points", "/joints"}),
        (rigs.geometry(depth=None, keypoints2d=None, keypoints3d=None), {"/camera_2"}),
        (rigs.geometry(R=None, t=None, points="camera"), {"/camera_0", "/joints"}),
        (ps.Geometry(image="rgb", keypoints2d="npz.kp2d"), {"/image_2"}),
    ],
    ids=["proposed", "cameras", "camera space", "no cameras"],
)
def test_the_scene_has_what_the_set_can_give(geometry, nodes):
    rigs.write("shards", rigs.geometry(), declared=False, count=1)
    server = Viewer(tables_of("shards")["train"], geometry, 0).server
    try:
        assert [node for node in nodes if server.scene.get_handle_by_name(node) is None] == []
    finally:
        server.stop()
