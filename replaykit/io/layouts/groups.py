"""Arrays of their own for each episode: robomimic's groups, a list of paths, d3rlpy 2's sets."""

import posixpath
import re
from collections.abc import Iterator

from replaykit.io.containers.arrays import Arrays, Contents, counting_order
from replaykit.io.episodes.endings import Endings, read_endings
from replaykit.io.episodes.stream import Episodes, by_flags
from replaykit.io.episodes.table import Reading, Table
from replaykit.io.layouts.plain import check_nothing_is_missed
from replaykit.io.notes import named

_NUMBERED = re.compile(r"((?:[^/]*/)*?[^/]*?)[0-9]+/")
_D3RLPY = re.compile(r"([a-z_]+)_([0-9]+)(?:_([0-9]+))?")


def is_grouped(contents: Contents, reading: Reading) -> bool:
    return bool(_groups(contents.arrays, reading))


def read_groups(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    groups = _groups(contents.arrays, reading)
    grouped: dict[str, Arrays] = {name: {} for name in sorted(groups, key=counting_order)}
    for name, array in contents.arrays.items():
        if group := next((x for x in _parents(name) if x in groups), None):
            grouped[group][name.removeprefix(group)] = array
        else:
            reading.left_out[name] = None
    for group, arrays in grouped.items():
        with named(group[:-1] if group[:-1].strip("0123456789") else f"episode {group[:-1]}"):
            table = Table.of(arrays, reading)
            is_demo, steps = group.startswith("data/demo_"), table.length("action")
            if not is_demo:
                check_nothing_is_missed(table, reading)
            if steps and (is_demo or (group.startswith("traj_") and table.length("obs") > steps)):
                yield _demonstration(table, reading)
            else:
                # Groups such as train and test may each hold any number of episodes.
                is_episode = len(groups) > 3 or any(x.isdigit() for x in group)
                yield from by_flags(table, reading, is_episode=is_episode)


def _demonstration(table: Table, reading: Reading) -> Episodes:
    """Its flags mark success, which a demonstration can lose again."""
    endings = read_endings(table, steps := table.length("action"), reading, is_episode=True)
    if endings.ended[:-1].any() and not reading.episode_length:
        reading.note("each demo is one episode, so flags before its last row are left out")
        endings = Endings.at_last(steps, endings.terminated[-1], endings.truncated[-1])
    return Episodes.of(table, endings)


def _parents(name: str) -> list[str]:
    """a/ and a/b/ for a/b/c."""
    return [name[: slash.end()] for slash in re.finditer("/", name)]


def _groups(arrays: Arrays, reading: Reading) -> set[str]:
    """The outermost groups that hold an action, with any that are numbered like them."""
    actions, observations = map(reading.stated.spellings, ("action", "obs"))
    numbered = {found[0]: found[1] for name in arrays if (found := _NUMBERED.match(name))}
    # A key that reaches into one numbered group would read that episode alone.
    actions = {x for x in actions if not numbered.keys() & _parents(x)}
    holders = {
        parent
        for name in arrays
        for parent in ["", *_parents(name)]
        if actions & {rest := name.removeprefix(parent), *(x[:-1] for x in _parents(rest))}
    }
    if "" in holders or any(name.partition("/")[0] in observations for name in arrays):
        return set()
    holders = {x for x in holders if not holders.intersection(_parents(posixpath.dirname(x)))}
    stems = {numbered[group] for group in holders & numbered.keys()}
    return holders | {group for group, stem in numbered.items() if stem in stems or not holders}


def is_d3rlpy(contents: Contents, reading: Reading) -> bool:
    return {"num_episodes", "actions_0"} <= contents.arrays.keys()


def read_d3rlpy(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    sets: dict[int, Arrays] = {}
    for name, array in contents.arrays.items():
        if found := _D3RLPY.fullmatch(name):
            field, episode, part = found.groups()
            sets.setdefault(int(episode), {})[f"{field}/{part}" if part else field] = array
    if (count := contents.arrays["num_episodes"].integers("num_episodes")) != [len(sets)]:
        raise ValueError(f"num_episodes is {count[0]:,}, but it has arrays for {len(sets):,}")
    for episode in sorted(sets):
        with named(f"episode {episode}"):
            yield from by_flags(Table.of(sets[episode], reading), reading, is_episode=True)
