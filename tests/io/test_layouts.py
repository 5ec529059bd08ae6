"""Episodes in every layout come back exactly, and spoiled ones are refused with their cause."""

import collections
import json
import pickle
import re
import tracemalloc

import numpy as np
import pytest
import zarr

import replaykit as rk
from replaykit.cli import main
from replaykit.io import convert
from tests.io import layouts
from tests.io.helpers import assert_refused, assert_same, noted, recipe
from tests.io.layouts import D4RL, LAYOUTS, Layout, hdf5, joined, named, npz, pickled, walks

FLAGLESS = "d3rlpy_2", "isaac_lab", "pickled_demonstrations", "list_of_episodes"
SPOILS = {
    "late": lambda flags: np.roll(flags, 1, axis=0),
    "early": lambda flags: np.roll(flags, -1, axis=0),
    "inverted": np.logical_not,
}
CAUSES = (
    "one row late|one row early|shifted by a row|goes on|inverted|disagree|must rise|indices make|"
    "does not mark first rows"
)


def same(flags):
    return flags


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_comes_back_exactly(tmp_path, monkeypatch, name, seed):
    if seed:
        monkeypatch.setattr("replaykit.storage.plan._CHUNK_BYTES", 500 * seed)
    episodes, layout = walks(seed), LAYOUTS[name]
    layout.assert_read(convert(layout.write(tmp_path / "data", episodes, same)).buffer, episodes)


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("name", [name for name in LAYOUTS if name not in FLAGLESS])
def test_shifted_and_inverted_flags_are_refused(tmp_path, name, spoil):
    source = LAYOUTS[name].write(tmp_path / "data", walks(0), SPOILS[spoil])
    with pytest.raises(rk.FormatError, match=CAUSES):
        convert(source, tmp_path / "out.pkl")
    assert [path.name for path in tmp_path.iterdir()] in ([], ["data"])


@pytest.mark.parametrize(
    "name, keys, cause",
    [
        ("stable_baselines_2", {"terminated": "episode_starts"}, "marks the first row"),
        ("d4rl", {"obs": "next_observations", "next_obs": "observations"}, "swapped"),
        ("d4rl", {"obs": "next_observations"}, "no next_obs, but observations could be"),
        ("d4rl", {"continues": "terminals"}, "goes on"),
        ("npy_files", {"first": "terminals"}, "does not mark first|disagree"),
        ("d3rlpy_1", {"truncated": "terminals"}, "disagree"),
        ("torchrl", {"terminated": "terminated"}, "terminated is next/terminated"),
        ("tianshou", {"terminated": "_meta/done"}, "in this layout terminated is terminated"),
        ("dreamer_3", {"terminated": "is_last"}, "in this layout"),
        ("drq", {"continues": "discount"}, "in this layout"),
        ("imitation", {"done": "terminal"}, "in this layout"),
        ("robomimic", {"obs": "data/demo_0/obs", "action": "data/demo_0/actions"}, "no source has"),
        ("paths", {"first": "terminal"}, "does not mark first rows"),
    ],
)
def test_a_wrong_key_is_refused(tmp_path, name, keys, cause):
    with pytest.raises(ValueError, match=cause):
        convert(LAYOUTS[name].write(tmp_path / "data", walks(0), same), keys=keys)


@pytest.mark.parametrize(
    "name, keys",
    [
        ("tianshou", {"obs": "_meta/obs", "action": "_meta/act", "reward": "_meta/rew"}),
        ("torchrl", {"reward": "next/reward", "next_obs": "next/observation"}),
        ("drq", {"obs": "observation"}),
        ("diffusion_policy", {"obs": "data/state"}),
        ("diffusion_policy", {"obs": "state"}),
        ("isaac_lab", {"obs": "obs/state"}),
    ],
)
def test_keys_keep_a_layout_s_alignment(tmp_path, name, keys):
    episodes, layout = walks(0), LAYOUTS[name]
    source = layout.write(tmp_path / "data", episodes, same)
    layout.assert_read(convert(source, keys=keys).buffer, episodes)


def follow_hints(source, out, capsys, answers, flags=()):
    """Do what each refusal says, as a user would. Returns the buffer, or None without a hint."""
    options = dict(flags)
    for _ in range(8):
        if not main(["convert", str(source), "--out", str(out), *sum(options.items(), ())]):
            return rk.load(out)
        message = capsys.readouterr().err
        if not (
            hint := re.search(r"(--keys|--order|--episode-length) (N\b|\S+[=,][\w=,/]*\w)", message)
        ):
            return None
        value = re.sub(r"(\w+)=NAME", lambda x: f"{x[1]}={answers[x[1]]}", hint[2])
        options[hint[1]] = answers["N"] if value == "N" else value
    raise AssertionError("the hints lead in a circle")


def as_groups(path, arrays):
    parts = {k: np.split(x, 4) for k, x in arrays.items()}
    return hdf5(path, {f"run{i}/{k}": x[i] for k, x in parts.items() for i in range(4)})


def as_steps(path, arrays):
    return pickled(
        path, [dict(zip(arrays, x, strict=True)) for x in zip(*arrays.values(), strict=True)]
    )


@pytest.mark.parametrize("keep", [npz, as_groups, as_steps])
@pytest.mark.parametrize("final", [True, False])
@pytest.mark.parametrize("meaning", ["done", "mask", "first", "late", "early", "none"])
def test_hints_lead_to_the_right_data_or_to_a_refusal(tmp_path, capsys, keep, final, meaning):
    episodes = [episode | {"ended": True} for episode in walks(1, [12] * 12)]
    steps = joined(episodes)
    steps |= {"mask": ~steps["done"], "none": np.zeros(144, bool)}
    steps |= {name: SPOILS[name](steps["done"]) for name in ("late", "early")}
    arrays = named(steps, same, s="obs", a="action", gain="reward", flag=meaning)
    arrays |= {"s2": steps["next_obs"]} if final else {}
    answers = {"obs": "s", "action": "a", "reward": "gain", "next_obs": "s2", "done": "flag"}
    source = keep(tmp_path / "data", arrays)
    buffer = follow_hints(source, tmp_path / "out", capsys, answers | {"N": "12"})
    if meaning == "early":
        assert buffer is None
    elif meaning == "none" and final:  # the jumps end the episodes, which then have no flag
        assert_same(buffer[:].next_obs, steps["next_obs"])
        assert len(buffer.episodes()) == 12
    else:
        Layout(None, final, endings=meaning in ("done", "mask")).assert_read(buffer, episodes)


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {*FLAGLESS, "generator", "ogbench"}))
def test_the_hint_for_an_inverted_flag_misreads_no_layout(tmp_path, capsys, name):
    """OGBench is known only by its flags, so with others it is a file of plain demonstrations."""
    episodes, layout = walks(0), LAYOUTS[name]
    source = layout.write(tmp_path / "data", episodes, np.logical_not)
    if buffer := follow_hints(source, tmp_path / "out", capsys, {}):
        layout.assert_read(buffer, episodes)


@pytest.mark.parametrize("lengths", [[300], [20] * 9])
def test_a_memory_with_a_mask(tmp_path, capsys, lengths):
    steps = joined(walks(0, lengths))
    mask = 1.0 - steps["done"] * (len(lengths) > 1)
    columns = [steps[x] for x in ("obs", "action", "reward", "next_obs")]
    source = pickled(tmp_path / "data", collections.deque(zip(*columns, mask, strict=True)))
    assert_refused(source, "--order obs,action,reward,next_obs,continues")
    got = follow_hints(source, tmp_path / "out", capsys, {})[:]
    assert_same((got.next_obs, got.terminated), (steps["next_obs"], mask == 0))


def test_a_drq_episode(tmp_path):
    arrays = {"observation": np.arange(4.0), "action": [0, 10, 11, 12], "reward": [0, 0, 0, 5]}
    got = convert(npz(tmp_path / "data", arrays | {"discount": [1, 1, 1, 0]})).buffer[:]
    assert (got.action.tolist(), got.reward.tolist()) == ([10, 11, 12], [0, 0, 5])
    assert (got.next_obs.tolist(), got.terminated.tolist()) == ([1, 2, 3], [False, False, True])


def test_the_alignments_of_dreamer_and_rlds_are_never_mixed_up():
    rows = joined(walks(0), layouts.rows_of)
    rlds = named(rows, same, observation="obs", action="taken", **layouts.MARKS)
    rlds["reward"] = np.roll(rows["reward"], -1)
    for arrays in (rlds, rlds | {"discount": np.ones(len(rows["obs"]))}):
        with pytest.raises(rk.FormatError, match="another alignment"):
            convert(arrays)
    with pytest.raises(rk.FormatError, match="actions and rewards look one row late"):
        convert(named(rows, same, obs="obs", action="led", reward="reward", done="last"))


def test_arrays_without_endings_need_the_right_length():
    episodes = walks(0, [20] * 9)
    arrays = named(joined(episodes), same, **D4RL) | {"terminals": np.zeros(180, bool)}
    with pytest.raises(rk.FormatError, match=r"no flag ever ends.*--episode-length N"):
        convert(arrays)
    for length in (10 + 9, 21, 30, 40, 180):
        with pytest.raises(rk.FormatError, match=r"break off|leap|one row"):
            convert(arrays, episode_length=length)
    Layout(None, False, endings=False).assert_read(
        convert(arrays, episode_length=20).buffer, episodes
    )
    with pytest.raises(ValueError, match="no source is such"):
        convert(convert(arrays, episode_length=20).buffer, episode_length=20)


def test_time_limits_that_have_no_flag_beside_endings_that_have():
    episodes = [
        x | {"ended": len(x["action"]) < 30} for x in walks(0, [30, 30, 12, 30, 17, 30] * 2)
    ]
    arrays = named(joined(episodes), same, **D4RL, terminals="terminated")
    with pytest.raises(rk.FormatError, match=r"resets at a time limit.*--episode-length N"):
        convert(arrays)
    Layout(None, final=False).assert_read(convert(arrays, episode_length=30).buffer, episodes)


@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
def test_one_shifted_flag_beside_a_right_one(flag):
    arrays = named(joined(walks(0)), same, **D4RL, **layouts.BOTH)
    with pytest.raises(rk.FormatError, match="one row early"):
        convert(arrays | {flag: np.roll(arrays[flag], -1)})


def test_repeated_flags_and_unfilled_rows_in_plain_arrays():
    arrays = named(joined(walks(0)), same, **D4RL, terminals="done")
    with pytest.raises(rk.FormatError, match="several last steps"):
        convert(arrays | {"terminals": arrays["terminals"] | np.roll(arrays["terminals"], -1)})
    with pytest.raises(rk.FormatError, match=r"never filled \(88 rows"):
        convert({name: np.concatenate([x, np.zeros_like(x[:88])]) for name, x in arrays.items()})
    with pytest.raises(rk.FormatError, match="terminals and dones disagree"):
        convert(arrays | {"dones": np.roll(arrays["terminals"], 3)})


@pytest.mark.parametrize("keep", [npz, as_groups, as_steps])
@pytest.mark.parametrize(
    "flags",
    [
        {"dones": "done", "masks": "goes_on"},
        {"dones": "done", "time_outs": "truncated"},
        {"dones": "done", "is_terminal": "terminated"},
        {"terminals": "terminated", "dones_float": "done"},
    ],
)
def test_a_second_flag_is_not_left_out(tmp_path, capsys, keep, flags):
    steps = joined(episodes := walks(0, [9] * 12))
    steps["goes_on"] = 1.0 - steps["terminated"]
    source = keep(tmp_path / "data", named(steps, same, **D4RL, next_obs="next_obs", **flags))
    assert_refused(source, f"{list(flags)[1]} looks like a flag")
    Layout(None).assert_read(follow_hints(source, tmp_path / "out", capsys, {}), episodes)


def test_one_value_for_an_episode_may_be_a_flag_or_be_left_out():
    episodes = [{"obs": [1.0, 2.0], "action": [0], "is_terminal": True}]
    with pytest.raises(rk.FormatError, match="--keys terminated=is_terminal"):
        convert(episodes)
    assert convert(episodes, keys={"terminated": "is_terminal"}).buffer[0].terminated
    assert convert(episodes, keys={"terminated": "_"}).buffer[0].truncated


def test_environments_that_take_turns_need_their_next_obs():
    steps = joined(walks(0, [40] * 6))
    steps = {name: x[np.arange(240).reshape(6, -1).T.ravel()] for name, x in steps.items()}
    with pytest.raises(rk.FormatError, match="take turns among several environments"):
        convert(named(steps, same, **D4RL, **layouts.BOTH))
    got = convert(named(steps, same, **D4RL, **layouts.BOTH, next_obs="next_obs")).buffer
    assert_same(got[:].next_obs, steps["next_obs"])


@pytest.mark.parametrize("rows", [9, 10])
def test_stacked_episodes_are_not_taken_for_steps(rows):
    episodes = walks(0, [9] * 12)
    stacked = {name: np.stack([x[name][:rows] for x in episodes]) for name in ("obs", "action")}
    with pytest.raises(rk.FormatError, match="a row may be a whole episode"):
        convert(stacked, episode_length=9)


def test_pickled_steps_and_episodes_are_not_taken_for_each_other(tmp_path):
    steps = joined(walks(0, [9] * 12))
    arrays = {"obs": steps["obs"], "action": steps["next_obs"]}
    assert_same(
        convert(as_steps(tmp_path / "a", arrays), episode_length=9).buffer[:].obs, steps["obs"]
    )
    assert_refused(pickled(tmp_path / "b", [[(0, 1, 1.0, 2, False)] * 5] * 3), "for each episode")


def test_a_trajectory_stays_whole_while_success_comes_and_goes():
    (episode,) = walks(0, [9])
    group = {"obs": episode["obs"], "actions": episode["action"], "terminated": np.arange(9) > 3}
    group["terminated"][6] = False
    (got,) = convert({"traj_0": group}).buffer.episodes()
    assert_same((got.next_obs, got.terminated), (episode["obs"][1:], np.arange(9) == 8))


def test_steps_that_are_each_an_episode():
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(101, 3))
    bandit = {"obs": obs[:-1], "action": rng.integers(0, 3, 100), "reward": obs[:-1, 0]}
    bandit["done"] = np.ones(100, bool)
    assert len(convert(bandit).buffer.episodes()) == 100
    assert len(convert(bandit | {"next_obs": obs[1:]}, episode_length=1).buffer.episodes()) == 100


def test_the_last_episode_may_have_its_final_observation():
    episodes = walks(0, [9, 9, 9])
    arrays = named(joined(episodes), same, **D4RL, **layouts.BOTH)
    arrays["observations"] = np.concatenate([arrays["observations"], episodes[-1]["obs"][-1:]])
    got = convert(arrays).buffer.episodes()
    assert [len(x) for x in got] == [9, 8, 9]
    assert_same(got[2].next_obs, episodes[2]["obs"][1:])


@pytest.mark.parametrize("out", [None, "out.pkl", "out/", "out.npz"])
def test_episodes_from_python(tmp_path, out):
    def episodes():
        for index in range(3):
            obs = [{"t": t, "word": f"w{t}"} for t in range(4)]
            yield {
                "obs": obs,
                "action": [1, 2, 3],
                "terminated": index == 1,
                "info": {"n": [7] * 3},
            }

    result = convert(episodes(), out and f"{tmp_path}/{out}")
    got = result.buffer.episodes()
    assert [(x.terminated[-1], x.truncated[-1]) for x in got] == [(0, 1), (1, 0), (0, 1)]
    assert got[2].next_obs["word"] == ["w1", "w2", "w3"] and got[2].extras["n"].tolist() == [7] * 3
    assert result.buffer.capacity == 9 and noted(result, "no rewards")
    assert len(list(tmp_path.iterdir())) == bool(out)


def test_episodes_that_differ_and_iterators_that_fail(tmp_path):
    narrow, wide = ({"obs": np.full(3, 0.1, x), "action": [1, 2]} for x in ("f4", "f8"))
    assert convert([narrow, wide]).buffer[-1].obs == 0.1
    for later, cause in (
        (wide, "would round"),
        ({"obs": {"a": [1, 2]}, "action": [1]}, "some steps"),
    ):
        with pytest.raises(rk.FormatError, match=f"episode 1: .*{cause}"):
            convert(iter([narrow, later]))
    with pytest.raises(KeyError):
        convert(
            ({"obs": x["obs"], "action": x["action"]} for x in (wide, {})), tmp_path / "a" / "b"
        )
    assert not list(tmp_path.iterdir())


def test_episodes_from_a_generator_are_not_held(tmp_path):
    def episodes(count):
        for index in range(count):
            yield {"obs": np.full((21, 256, 256), index, np.uint8), "action": np.arange(20)}

    convert(episodes(1), tmp_path / "warm", format="folder")
    tracemalloc.start()
    convert(episodes(100), tmp_path / "out", format="folder")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 21 * 256**2 / 4


def test_any_replay_is_a_source(tmp_path):
    one, other = (convert(layouts.d4rl(tmp_path / f"{x}", walks(x), same)).buffer for x in (0, 1))
    result = convert(rk.Windows(rk.Mixture([one, other]), {"obs": [0]}))
    assert_same(result.buffer[:].obs, np.concatenate([one[:].obs, other[:].obs]))
    assert noted(result, "under a Windows are taken as they are stored")
    for name, buffer in (("a", one), ("b", other)):
        convert(buffer, f"{tmp_path}/actors/{name}/")
    assert len(convert(rk.follow(tmp_path / "actors")).buffer) == len(result.buffer)


@pytest.mark.parametrize(
    "file, cause",
    [
        ("meta/info.json", "LeRobot.*#lerobot"),
        ("1.0.0/features.json", "RLDS.*#rlds"),
        ("dataset_info.json", "Hugging Face"),
    ],
)
def test_datasets_with_readers_of_their_own_get_a_recipe(tmp_path, file, cause):
    (path := tmp_path / "data" / file).parent.mkdir(parents=True)
    path.write_text("{}")
    assert_refused(tmp_path / "data", cause)


def test_the_recipes_for_lerobot_and_rlds():
    episodes, picture = walks(0), np.arange(256, dtype="u1").reshape(1, 16, 16)
    frames = [
        {"episode_index": index, "observation.state": obs, "action": action, "task": "walk"}
        | {"observation.image": picture.astype("f4") / 255}
        for index, episode in enumerate(episodes)
        for obs, action in zip(episode["obs"], episode["action"], strict=False)
    ]
    got, steps = convert(recipe("lerobot_episodes")(frames)).buffer, joined(episodes)
    assert_same((got[:].obs["observation.state"], got[:].action), (steps["obs"], steps["action"]))
    assert_same((got[5].obs["observation.image"], got[:].truncated), (picture, steps["done"]))

    def rlds(rows):
        columns = rows["obs"], rows["taken"], np.roll(rows["reward"], -1), rows["terminal"]
        names = "observation", "action", "reward", "is_terminal"
        return {"steps": (dict(zip(names, x, strict=True)) for x in zip(*columns, strict=True))}

    dataset = map(rlds, map(layouts.rows_of, episodes))
    Layout(None).assert_read(convert(recipe("rlds_episodes")(dataset)).buffer, episodes)


RAN = []


class Call:
    def __reduce__(self):
        return run, ()


def run():
    RAN.append(True)


def test_a_zarr_store_cannot_name_a_codec_that_runs_code(tmp_path):
    path = layouts.diffusion_policy(tmp_path / "data", walks(0), same)
    description = path / "data" / "state" / ".zarray"
    codecs = {"compressor": None, "filters": [{"id": "pickle"}]}
    description.write_text(json.dumps(json.loads(description.read_text()) | codecs))
    (description.parent / "0.0").write_bytes(pickle.dumps(Call()))
    assert_refused(path, "needs the codec pickle")
    assert not RAN


def test_a_zarr_store_is_not_believed(tmp_path):
    path = layouts.diffusion_policy(tmp_path / "data", walks(0), same)
    (path / "data" / "state" / "1.0").write_bytes(b"damaged")
    assert_refused(path, "cannot read")
    zarr.open_group(path).create_array("data/more", shape=(9, 2**40), chunks=(1, 9), dtype="f4")
    assert_refused(path, "far more data")
