import base64
import http.client
import itertools
import pickle
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit import view
from replaykit.buffers.inside.filler import Filler
from replaykit.view.parts import Part
from replaykit.view.summary.overview import survey
from replaykit.view.web import panels, plots
from replaykit.view.web.answers import Answers
from tests.view import buffers
from tests.view.buffers import train


@pytest.fixture(scope="module")
def client():
    with (
        view.serve(buffers.pong()) as viewer,
        httpx.Client(base_url=viewer.url, trust_env=False) as client,
    ):
        yield client


def pixels(encoded):
    return np.frombuffer(base64.b64decode(encoded), np.uint8).reshape(84, 84, -1).squeeze()


def test_a_step_is_served_bit_for_bit(client):
    stored, served = buffers.pong()[501], client.get("api/step?id=501").json()
    part = served["parts"][0]
    for side in ("obs", "next_obs"):
        np.testing.assert_array_equal(
            [pixels(x) for x in part["sides"][side]], getattr(stored, side)
        )
    changed = [pixels(x).any(2) for x in part["sides"]["difference"]]
    np.testing.assert_array_equal(changed, stored.obs != stored.next_obs)
    assert part["overlaps"] is True


@pytest.mark.parametrize("host", ["evil.test", "127.0.0.1.evil.test", "localhost.evil.test:80", ""])
@pytest.mark.parametrize("path", ["", "main.js", "api/overview"])
def test_a_foreign_host_is_refused(client, host, path):
    assert client.get(path, headers={"Host": host}).status_code == 400
    assert client.get(path, headers={"Host": "localhost:9000"}).status_code == 200


@pytest.mark.parametrize(
    "path", ["/app.py", "/../app.py", "/%2e%2e/app.py", "/static/main.js", f"/{__file__}", "/api"]
)
def test_nothing_else_is_served(client, path):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request("GET", path)  # unlike httpx, it sends the dots as they are
    assert connection.getresponse().status == 404
    connection.close()


def test_it_is_read_only_and_closed_to_other_sites(client):
    assert client.base_url.host == "127.0.0.1"
    assert client.post("api/step").status_code == 405
    headers = client.get("", headers={"Origin": "http://evil.test"}).headers
    assert "default-src 'self'" in headers["content-security-policy"]
    assert "access-control-allow-origin" not in headers


@pytest.mark.parametrize(
    ("query", "status", "message"),
    [
        ("step?id=x", 400, "id must be an integer"),
        ("step?id=-1", 404, "never issued"),
        (f"step?id={10**30}", 404, "never issued"),
        (f"step?id=0&move={10**30}&jump=end", 404, "no later episode end"),
        ("step?id=0&jump=up", 400, "jump must be"),
        ("step?self=1", 400, "self"),
        ("timeline", 400, "id"),
        ("episodes?sort=__class__", 400, "sort must be"),
    ],
)
def test_bad_questions_get_a_reason(client, query, status, message):
    response = client.get(f"api/{query}")
    assert response.status_code == status and message in response.json()["error"]


@pytest.mark.parametrize("seed", range(3))
def test_moves_and_lists_agree_with_the_episodes(seed):
    generator, buffer, clock = np.random.default_rng(seed), rk.ReplayBuffer(60), [0, 0, 0]
    for stream in generator.integers(3, size=100).tolist():
        reward, done, skips = generator.random(3) < [0.3, 0.1, 0.05]
        clock[stream] += 1 + int(skips)
        buffer.add(clock[stream], 0, -float(reward), clock[stream] + 1, done, stream=stream)
    answers, episodes = Answers(buffer, False), list(buffer.episodes())
    ids = np.concatenate([episode.id for episode in episodes]).tolist()
    targets = {
        "reward": {step for step in ids if buffer.get(step).reward},
        "end": {episode.id[-1] for episode in episodes},
    }
    for place, step in enumerate(ids):
        assert answers.step(step, -1)["id"] == ids[max(place - 1, 0)]
        for jump, wanted in targets.items():
            if later := [other for other in ids[place + 1 :] if other in wanted]:
                assert answers.step(step, jump=jump)["id"] == later[0]
            else:
                with pytest.raises(LookupError, match="no later"):
                    answers.step(step, jump=jump)
    rows = [(row["first"], row["length"], row["return"]) for row in answers.episodes()["rows"]]
    assert rows == [(episode.id[0], len(episode), episode.reward.sum()) for episode in episodes]


def test_a_long_timeline_keeps_every_reward():
    buffer, t = rk.ReplayBuffer(5000), np.arange(5000)
    buffer.extend(t, t % 2, (t == 1234) * 3.0 - (t == 4321), t + 1, t == 4999)
    line = Answers(buffer, False).timeline(0)
    assert len(line["times"]) < 500 and (max(line["highs"]), min(line["lows"])) == (3, -1)


@pytest.mark.parametrize("count", [1, 2, 399, 400, 401, 5000])
def test_thinned_lines_keep_what_every_stretch_holds(count):
    generator = np.random.default_rng(count)
    table = generator.standard_cauchy((count, 6))
    table[generator.random(table.shape) < [0, 0.001, 0.01, 0.5, 1, 0]] = np.nan
    table[count // 2, 5] = -np.inf
    times, lines, gaps = plots.thin(count, lambda start, stop: table[start:stop])
    assert len(times) <= plots.POINTS and (times[0], times[-1]) == (0, count - 1)
    reach = 0 if count <= plots.POINTS else 2 * count / plots.POINTS + 1
    for column, line, broken in zip(table.T, lines, gaps, strict=True):
        finite = np.isfinite(column)
        drawn = {y: t for t, y in zip(times, line, strict=True) if y is not None}
        assert all(abs(np.flatnonzero(column == y)[0] - t) <= reach for y, t in drawn.items())
        assert not finite.any() or {column[finite].min(), column[finite].max()} <= drawn.keys()
        assert line[-1] == (column[-1] if finite[-1] else None)
        apart = np.abs(np.subtract.outer(np.flatnonzero(~finite), np.take(times, broken)))
        assert all((apart.min(axis, initial=count) <= reach).all() for axis in (0, 1))


def test_a_spot_shows_what_would_be_left_out():
    stacks = buffers.stacks(np.random.default_rng(0).random((9, 200)))
    buffer = buffers.of([{**dict.fromkeys(map(str, range(70)), 0.5), "z": s} for s in stacks])
    answers = Answers(buffer, False)
    assert answers.step(0)["links"] == [{"text": "later leaves →", "leaf": 64}]
    newest, older = (answers.step(0, leaf=70, component=at)["parts"][-1] for at in (750, 5))
    assert (newest["indices"][0], newest["notes"][1]) == ("3, 128", "the newest of a stack")
    assert float(older["sides"]["obs"][5]) == stacks[0][0, 5]
    line = answers.timeline(0, leaf=70, component=750)["series"]["obs['z']"][22]
    assert line == [stack[3, 150] for stack in stacks]
    with pytest.raises(LookupError, match="no component 800"):
        answers.step(0, leaf=70, component=800)


def reached(answers):
    """All the numbers and text on the pages that links lead to, from a step's first."""
    found, seen, spots = [], set(), [(None, None)]
    while spots:
        if (spot := spots.pop()) not in seen:
            seen.add(spot)
            step = answers.step(0, leaf=spot[0], component=spot[1])
            links = [*step["links"], *step["others"]]
            found += [other["text"] for other in step["others"]]
            for part in step["parts"]:
                links += part["links"]
                links += [{"leaf": part["leaf"], "component": c} for c in part.get("origins", ())]
                found += [row["text"] for row in part.get("rows", ())]
                if part["kind"] == "vector":
                    found += itertools.chain(*part["sides"].values())
            spots += [(link["leaf"], link.get("component")) for link in links]
    return " ".join(found)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x: x,
        lambda x: x.reshape(3, 1, 100),
        lambda x: x.reshape(5, 6, 10, 1),
        lambda x: x.reshape(10, 10, 3),
        lambda x: {str(k): row for k, row in enumerate(x.reshape(150, 2))},
        lambda x: spaces.GraphInstance(x.reshape(150, 2), None, None),
        lambda x: spaces.GraphInstance(x.reshape(1, 300), None, None),
    ],
)
def test_links_reach_every_digit_of_every_value(shape, monkeypatch):
    monkeypatch.setattr(panels, "_MAX_FRAMES", 2)
    values = np.random.default_rng(0).normal(size=(4, 300)) + 1.7e9
    extras = {"plan": values[2], "clock": values[3, 0], "log": "word " * 201 + "end"}
    buffer = rk.ReplayBuffer(1, extras=extras)
    buffer.add(shape(values[0]), values[3, 1:9], 0, shape(values[1]), True)
    text = reached(Answers(buffer, False))
    assert {*values[:3].flat, *values[3, :9]} <= {*map(float, re.findall(r"\d{10}\.\d+", text))}
    assert "word end" in text


def test_the_figures_of_a_buffer_that_is_being_filled_agree():
    buffer, stop = train(rk.PrioritizedReplayBuffer(10**6), range(5)), threading.Event()

    def fill():
        while not stop.is_set():
            train(buffer, range(len(buffer), len(buffer) + 5))

    with ThreadPoolExecutor() as pool:
        pool.submit(fill)
        try:
            seen = [survey(buffer)[1] for _ in range(20)]
        finally:
            stop.set()
    assert seen[0]["size"] < seen[-1]["size"]
    for data in seen:
        counts = [sum(x["count"] for x in data[k]["counts"]) for k in ("actions", "priorities")]
        assert {*counts, sum(data["reward_counts"].values()), 5 * data["episodes"]} == {
            data["size"]
        }


def test_only_the_frames_on_show_are_decoded(monkeypatch):
    frames = buffers.noise(301, 16, 16)
    buffer = buffers.of([{"camera": frame, "state": t} for t, frame in enumerate(frames)])
    answers = Answers(buffer, False)
    decoded = buffers.count_decoding(monkeypatch)
    answers.overview(), answers.episodes(), answers.timeline(5), answers.step(5)
    assert (decoded["obs['camera']"], decoded["next_obs['camera']"]) == (1, 1)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiBinary((6, 6, 2)),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.Box(-1, 1, (), np.float16),
        spaces.Box(-1, 1, (300,)),
        spaces.Box(0, 1, (0,)),
        spaces.Box(0, 9, (2, 1, 3, 4, 5), np.int64),
        spaces.Tuple([spaces.Text(5), spaces.Sequence(spaces.Discrete(2))]),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_every_kind_of_space_can_be_looked_at(space):
    space.seed(0)
    buffer = rk.ReplayBuffer(9, space, space)
    for _ in range(3):
        buffer.add(space.sample(), space.sample(), 1, space.sample(), True)
    answers = Answers(buffer, False)
    assert answers.step(1)["parts"] and answers.timeline(1)["length"] == 1
    assert answers.overview()["size"] == answers.checks()["steps_checked"] == 3
    assert view.step_image(buffer).ndim == view.contact_sheet(buffer).ndim == 3


def test_actions_show_as_they_were_played():
    buffer = rk.ReplayBuffer(9, spaces.Discrete(2), spaces.Box(0, 10, (1,)))
    Filler(buffer).set_action_scale("unit")
    buffer.add(0, [0.5], 1, 1, True)
    assert Answers(buffer, False).step(0)["others"][0]["text"] == "[7.5]"


def test_a_buffer_that_wraps_while_it_is_read():
    buffer, stop = rk.PrioritizedReplayBuffer(50), threading.Event()

    def run():
        t = 0
        while not stop.wait(0.0002):
            buffer.add([t], 0, t, [t + 1], t % 7 == 0, stream=0)
            if (t := t + 1) % 400 == 0:
                buffer.clear()

    writer, seen = threading.Thread(target=run), set()
    with view.serve(buffer) as viewer, httpx.Client(base_url=viewer.url, trust_env=False) as client:
        assert client.get("api/step").json() == {"error": "the buffer is empty"}
        writer.start()
        try:
            while len(seen) < 40:
                for question in ("overview", "checks", "episodes"):
                    assert client.get(f"api/{question}").status_code == 200
                if "error" not in (step := client.get("api/step").json()):
                    assert int(step["parts"][0]["sides"]["obs"][0]) == step["id"]
                    assert client.get(f"api/timeline?id={step['id']}").status_code in (200, 404)
                    seen.add(step["id"])
        finally:
            stop.set()
            writer.join()


def test_browsing_changes_nothing():
    buffer = buffers.pong()
    before, answers = pickle.dumps(buffer), Answers(buffer, True)
    assert answers.step(jump="priority")["id"] == 777
    answers.overview(), answers.checks(), answers.timeline(5)
    assert pickle.dumps(buffer) == before


def test_closing_ends_a_long_check(monkeypatch):
    started, read = threading.Event(), Part.read_in_chunks

    def endless(*arguments):
        started.set()
        return itertools.cycle(read(*arguments))

    monkeypatch.setattr(Part, "read_in_chunks", endless)
    with ThreadPoolExecutor() as pool:
        with view.serve(buffers.cartpole()) as viewer:
            asking = pool.submit(httpx.get, f"{viewer.url}api/checks", trust_env=False, timeout=60)
            assert started.wait(60)
        assert asking.result().json() == {"error": "the viewer is closing"}


def test_a_busy_port_is_named_and_closing_frees_it():
    with view.serve(rk.ReplayBuffer(1)) as viewer:
        port = urlsplit(viewer.url).port
        with pytest.raises(OSError, match=f"cannot listen on port {port}"):
            view.serve(rk.ReplayBuffer(1), port=port)
    socket.create_server(("127.0.0.1", port)).close()
