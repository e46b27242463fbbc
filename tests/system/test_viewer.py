"""`pose-shards view`, in a real browser. The server runs in this process, so the tests can also look at its scene."""

import io
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import takes
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import pose_shards as ps
from pose_shards_builder.read.reader import tables_of
from pose_shards_builder.read.sheets import overlays
from pose_shards_builder.storage.source import locate
from pose_shards_builder.tools.view import stage
from pose_shards_builder.tools.view.viewer import Viewer

import rigs
from checks import COMMAND

MARKUP = "<img src=x onerror=document.title='ran'> *b*"
BROWSER_FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Without a graphics card, sixty frames a second would keep all cores busy.
FEW_FRAMES = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 150);
window.cancelAnimationFrame = clearTimeout;
"""


class Visitor:
    """A user of the viewer's page."""

    def __init__(self, page):
        self.page, self.viewer = page, None
        self.status = page.locator("table").first

    def open(self, source="shards", **options):
        self.viewer = Viewer(locate(source), port=0, **options)
        self.page.goto(self.viewer.url)

    def reads(self, *texts):
        for text in texts:
            expect(self.status).to_contain_text(text)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def control(self, label):
        return self.page.locator(f"xpath=(//label[.='{label}']/following::input)[1]")

    def enter(self, label, text):
        self.control(label).fill(text)
        self.control(label).press("Enter")

    def choose(self, label, option):
        self.control(label).click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def node(self, name):
        return self.viewer.server.scene.get_handle_by_name(name)

    def sees(self, condition):
        """Wait until the pixels of the scene, which is drawn some time after the text, meet the condition."""
        self.page.add_style_tag(content=".mantine-Notifications-root { display: none }")  # It warns of slow WebGL.
        for _ in range(60):
            canvas = self.page.screenshot(clip=self.page.locator("canvas").first.bounding_box())
            if condition(np.asarray(Image.open(io.BytesIO(canvas)).convert("RGB")).astype(int)):
                return True
            self.page.wait_for_timeout(300)
        return False


def count(pixels, colour):
    return int((np.abs(pixels - colour).max(-1) < 50).sum())


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


@pytest.fixture
def user(browser):
    page = browser.new_page(viewport={"width": 1000, "height": 560})
    page.add_init_script(FEW_FRAMES)
    visitor = Visitor(page)
    yield visitor
    page.close()
    if visitor.viewer:
        visitor.viewer.server.stop()


def test_the_command_steps_searches_and_shows_names_as_text(user):
    rigs.write("shards", rigs.geometry(), names=[MARKUP, "1/2", "2/3"], count=3)
    requests = []
    user.page.on("request", lambda request: requests.append(urlsplit(request.url)))
    arguments = ["view", "shards", "--port", "0", "--no-browser", "--tolerance", "7"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE) as server:
        try:
            user.page.goto(server.stdout.readline().decode().split()[3].rstrip("."))
            user.reads(f"pose_000000  {MARKUP}", "the tolerance is 7")
            assert user.sees(lambda pixels: count(pixels, (0, 0, 0)) > 100)  # The cameras' images are nearly black.
            place_of_next = user.button("Next").bounding_box()
            user.enter("Name or id", "2/3")
            user.reads("3 of 3", "pose_000002  2/3")
            user.button("Next").click()
            user.reads("This is the last pose.", "3 of 3")
            for absent in ("17", "3/4"):
                user.enter("Name or id", absent)
                user.reads(f"Not found in the split train: {absent}", "3 of 3")
            user.enter("Position", "4")
            user.reads("There is no position 4.", "3 of 3")
            assert user.button("Next").bounding_box() == place_of_next
            user.button("Previous").click()
            user.reads("2 of 3", "1/2")
            user.control("Name or id").fill("ONERROR")
            user.button("Search").click()
            user.reads("1 of 3", "whose name contains it")
        finally:
            server.terminate()
    assert {each.hostname for each in requests if each.scheme.startswith("http")} == {"127.0.0.1"}
    assert user.page.title() != "ran" and not user.page.locator("img[src=x]").count()


@pytest.mark.parametrize(("views", "shift"), [(8, 0.3), (8, np.nan), (120, 0.3)])
def test_the_worst_view_comes_first_and_is_marked(user, views, shift):
    random, last = np.random.default_rng(0), views - 1

    def spoil(pose, at, files):
        files["npz.npz"]["kp2d"] += random.normal(0, 0.8, (rigs.JOINTS, 2))
        if (pose, at) == (1, last):
            files["npz.npz"]["t"] += (shift, 0, 0)
        del files["depth.npy"]

    rigs.write("shards", rigs.geometry(depth=None), change=spoil, views=views)
    user.open()
    user.reads("pose_000000")
    user.control("Worst first").check()
    user.reads("Worst first, by a check of", "1 of 2", "pose_000001")
    expect(user.control("View")).to_have_value(f"v{last}")
    names = user.status.locator("td:first-child").all_inner_texts()
    assert next(name for name in names if re.fullmatch(r"v\d+", name)) == f"v{last}"
    if np.isnan(shift):
        user.reads("1 view could not be measured", f"Not in 3Dv{last}")
        return
    cameras = {user.node(f"/camera_name_{at}").text: user.node(f"/camera_{at}") for at in range(min(views, 100))}
    assert [name for name, camera in cameras.items() if camera.thickness > 2] == [f"v{last}"]
    assert tuple(cameras[f"v{last}"].color) == stage.FAULTY
    assert user.sees(lambda pixels: count(pixels, stage.FAULTY) > 20)
    assert views <= 100 or "All 120 are checked, and 100 are shown" in user.status.inner_text()

    [eye] = [client.camera for client in user.viewer.server.get_clients().values()]
    forward = (eye.look_at - eye.position) / np.linalg.norm(eye.look_at - eye.position)
    rays = np.array([camera.position for camera in cameras.values()]) - eye.position
    widest_angle = np.arccos(rays @ forward / np.linalg.norm(rays, axis=1)).max()
    assert np.tan(widest_angle) < np.tan(eye.fov / 2) * min(eye.aspect, 1)


def test_a_small_person_can_be_judged_and_the_joints_hidden(user):
    photo = np.full((480, 640, 3), 128, np.uint8)
    photo[200:296, 405:435] = (0, 110, 0)
    joints = np.array([[[420, 204, 2], [430, 290, 2], [410, 290, 2]]], float)
    geometry = ps.Geometry(image="rgb", keypoints2d="npz.kp", joints=["nose", "left_ankle", "right_ankle"])
    with ps.ShardWriter("shards", geometry=geometry) as writer:
        writer.add(0, {"rgb/a.png": photo, "npz/a.npz": {"kp": joints}})
    user.open()
    user.reads("pose_000000")
    assert "no cameras" not in user.status.inner_text()
    user.button("To instance").click()

    def orange_and_blue(pixels):
        redness = pixels[..., 0] - pixels[..., 2]
        return (redness > 100).sum(), (redness < -100).sum()

    def has_thin_joints_on_a_large_person(pixels):
        return count(pixels, (0, 110, 0)) > 20_000 and all(0 < dot < 100 for dot in orange_and_blue(pixels))

    assert user.sees(has_thin_joints_on_a_large_person)
    names = [user.node(f"/joint_name_0_{joint}") for joint in range(3)]
    assert [name.text for name in names if name.visible] == ["nose", "left_ankle", "right_ankle"]
    user.control("Joints").uncheck()
    assert user.sees(lambda pixels: orange_and_blue(pixels) == (0, 0))
    assert not any(name.visible for name in names)


def test_damage_costs_only_what_it_touches(user):
    def spoil(pose, at, files):
        files["npz.npz"]["kp2d"] += 5 * (pose == 2)

    rigs.write("whole", rigs.geometry(), change=spoil, names=["a", "b", "c"], count=3)
    ps.pack("whole", "shards", poses_per_shard=1, workers=1)
    first, second, _ = sorted(Path("shards").rglob("*.tar"))
    mask, data = ps.ShardReader("shards", decode=False)[1]["seg"], first.read_bytes()
    first.write_bytes(data.replace(mask, mask[:40] + bytes(len(mask) - 40)))
    os.truncate(second, 600)
    user.open()
    user.reads("pose_000000", "seg")
    assert user.node("/camera_2") and user.node("/joints")
    user.enter("Name or id", "c")
    user.reads("pose_000002", "Left out", second.name)
    user.control("Worst first").check()
    user.reads("Worst first, by a check of")
    user.enter("Name or id", "c")
    user.reads("7.07 pixels off", second.name)


def test_a_set_without_geometry_says_what_is_missing(user):
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"rgb/a.png": np.full((48, 64, 3), (0, 110, 0), np.uint8)})
    user.open()
    user.reads("no cameras (K, R and t) and no joints", "check --save")
    assert user.sees(lambda pixels: count(pixels, (0, 110, 0)) > 20_000)


def test_a_slow_hub_shows_that_it_is_loading_and_splits_can_be_changed(user, hub):
    geometry = rigs.geometry(tolerance=3)
    rigs.write("whole", geometry, names=["a", "b", "c"], count=3)
    ps.pack("whole", "hf://datasets/user/set", poses_per_shard=1, workers=1)
    _, second, third = sorted(path for path in hub.repos["user/set"].files() if path.endswith(".tar"))
    with ps.ShardWriter("hf://datasets/user/set", split="val") as writer:
        writer.add("other", {"rgb/v0.png": np.zeros((8, 8, 3), np.uint8)})
    hub.seen.clear()
    user.open("hf://datasets/user/set", split="train")
    user.reads("pose_000000  a", "the tolerance is 3")
    expect(user.control("Split")).to_have_value("train")

    may_answer = threading.Event()
    hub.fail(third, lambda: may_answer.wait(60))
    user.enter("Name or id", "c")
    try:
        user.reads("Loading", "3 of 3")
        assert "pose_000000" not in user.status.inner_text() and user.node("/camera_0") is None
    finally:
        may_answer.set()
    user.reads("pose_000002  c")
    assert not hub.requests(second.removesuffix(".tar"))  # Neither the first page nor a search reads other shards.
    user.choose("Split", "val")
    user.reads("1 of 1", "other")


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


def labels_of_cameras(user, count):
    return {user.node(f"/camera_name_{at}").text: user.node(f"/camera_{at}") for at in range(count)}


def test_with_depth_alone_the_moved_camera_is_the_only_red_one_and_a_lost_one_comes_first(user):
    def spoil(pose, at, files):
        files["npz.npz"]["t"] += 0.4 * ((pose, at) == (1, 0))
        if (pose, at) == (2, 2):
            del files["npz.npz"]["t"]

    rigs.write("shards", rigs.geometry(keypoints2d=None, keypoints3d=None), change=spoil, views=4, count=4)
    user.open()
    user.control("Worst first").check()
    user.reads("1 of 4", "pose_000002", "its camera is missing")
    user.button("Next").click()
    user.reads("2 of 4", "pose_000001")
    expect(user.control("View")).to_have_value("v0")
    red = [name for name, camera in labels_of_cameras(user, 4).items() if tuple(camera.color) == stage.FAULTY]
    assert red == ["v0"]
    user.button("Previous").click()
    user.reads("pose_000002")
    user.control("Worst first").uncheck()
    user.reads("3 of 4", "pose_000002")


def test_a_camera_that_is_far_away_leaves_the_others_in_sight(user):
    def spoil(pose, at, files):
        files["npz.npz"]["t"] *= 1000 if at == 0 else 1

    rigs.write("shards", rigs.geometry(), change=spoil, views=4, count=1)
    user.open()
    user.reads("pose_000000")
    assert user.sees(lambda pixels: count(pixels, (0, 0, 0)) > 500)  # The sound cameras' images are nearly black.


def test_a_cmyk_photo_has_its_colours_and_fits_a_wide_window(user):
    photo = np.full((400, 640, 3), (0, 110, 0), np.uint8)
    photo[:, :40], photo[:, -40:] = (230, 0, 0), (0, 0, 230)
    file = io.BytesIO()
    Image.fromarray(photo).convert("CMYK").save(file, "JPEG", quality=95)
    with ps.ShardWriter("shards", geometry=ps.Geometry(image="rgb")) as writer:
        writer.add(0, {"rgb/a.jpg": file.getvalue()})
    user.page.set_viewport_size({"width": 1400, "height": 850})
    user.open()

    def is_whole(pixels):
        red, green, blue = (count(pixels, colour) for colour in ((230, 0, 0), (0, 110, 0), (0, 0, 230)))
        return green > 50_000 and min(red, blue) > green / 16

    assert user.sees(is_whole)
    user.page.set_viewport_size({"width": 1000, "height": 850})
    assert user.sees(is_whole)


def test_predictions_are_drawn_beside_the_labels_and_rank_the_poses(user):
    def predict(pose, at, files):
        error = 9.0 if (pose, at) == (2, 1) else pose + 1.0
        files["guess.npz"] = {"points": files["npz.npz"]["kp2d"] + error, "error": error}

    rigs.write("shards", rigs.geometry(points2d=["guess.points"]), change=predict, count=4)
    user.open()
    user.reads("pose_000000")
    user.choose("Rank by", "guess.error")
    user.reads("1 of 4", "pose_000002", "guess.error9", "Highest guess.error first")
    expect(user.control("View")).to_have_value("v1")
    user.choose("Show", "Images")
    assert user.sees(lambda pixels: count(pixels, overlays.FURTHER) > 20)
    user.control("Low is worse").check()
    user.reads("1 of 4", "pose_000000", "Lowest guess.error first")


def test_a_take_plays_and_has_a_slider_for_its_frames(user):
    takes.write_videos("shards")
    user.open()
    user.enter("Name or id", "day/run/3")
    user.reads("34 of 56", "day/run/3")
    slider = user.page.get_by_role("slider")
    expect(slider).to_have_attribute("aria-valuemax", "16")
    slider.press("End")
    user.reads("day/run/16")
    user.control("Play").check()
    expect(user.status).to_contain_text(re.compile(r"day/run/[2-9](?!\d)"))  # It has come round.
    user.control("Play").uncheck()
    user.viewer.wait()
    assert user.node("/camera_1") and user.node("/joints")


def test_a_search_for_an_id_or_a_name_does_not_read_every_name(user, hub):
    with ps.ShardWriter("hf://datasets/user/set", table=False) as writer:
        for number in range(60):
            noise = np.random.default_rng(number).integers(0, 255, (160, 160, 3), np.uint8)
            writer.add(f"cat{number}", {"rgb/a.png": noise})
    user.open("hf://datasets/user/set")
    user.reads("pose_000000")
    for text, title in (("37", "pose_000037"), ("cat52", "pose_000052")):
        hub.seen.clear()
        user.enter("Name or id", text)
        user.reads(title)
        assert len(hub.seen) < 10


def test_the_command_views_a_hub_id(user, hub):
    rigs.write("hf://datasets/user/set", rigs.geometry(), names=["a", "b"])
    with subprocess.Popen([*COMMAND, "view", "user/set", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            user.page.goto(server.stdout.readline().decode().split()[3].rstrip("."))
            user.reads("1 of 2", "pose_000000  a", "Reprojection")
        finally:
            server.terminate()


def test_a_damaged_split_is_named_and_the_others_can_be_seen(user):
    rigs.write("shards", rigs.geometry(), count=1)
    masks = [row["seg"] for row in ps.ShardReader("shards", decode=False)]
    with ps.ShardWriter("shards", split="val") as writer:
        writer.add("other", {"rgb/v0.png": np.zeros((8, 8, 3), np.uint8)})
    os.truncate("shards/val/manifest.json", 50)
    tar = Path("shards/shard_00000.tar")
    data = tar.read_bytes()
    for mask in masks:
        data = data.replace(mask, bytes(len(mask)))
    tar.write_bytes(data)
    user.open()
    user.reads("pose_000000", "val/manifest.json is damaged", "seg/v2.png is damaged")
    assert user.status.inner_text().count("pose-shards verify") == 1
    with pytest.raises(ps.DamagedError):
        Viewer(locate("shards"), split="val", port=0)
