"""What to search for an agent, from a TOML file. Each config class has a default space."""

import math
from collections.abc import Mapping, Sequence

from replaykit._files import StrPath
from replaykit.agents.config import AgentConfig
from replaykit.agents.off_policy import is_offline
from replaykit.agents.runs.config_file import read_table
from replaykit.agents.settings import check_names, rules_of
from replaykit.tune.dimensions import Range, is_number
from replaykit.tune.space import Space

_FORMS = "{ low = A, high = B }, perhaps with log = true, or { choices = [A, B] }"
# These shape only how an agent plays and stores its steps, so they do nothing offline.
_OF_PLAY = (
    "exploration_fraction",
    "final_epsilon",
    "train_every",
    "learning_starts",
    "buffer_size",
    "num_envs",
)


def default_space(config: AgentConfig) -> dict[str, object]:
    """The `search_space` of `config`, without the settings that would have no effect."""
    idle = _OF_PLAY if is_offline(config) else ()
    return {name: values for name, values in config.search_space.items() if name not in idle}


def read_space(path: StrPath, config: AgentConfig) -> Mapping[str, object]:
    """The space in a TOML file, with every end and choice checked as a setting of `config`."""
    kinds = {name: rule.kind for name, rule in rules_of(type(config)).items()}
    try:
        entries = read_table(path)
        check_names(entries, type(config))
        if "env" in entries:
            raise ValueError("env cannot be searched: pass --env")
        space = {name: _entry(name, value, kinds[name]) for name, value in entries.items()}
        for (name,), dimension in Space.parse(space).dimensions.items():
            is_range = isinstance(dimension, Range)
            for value in space[name][:2] if is_range else space[name]:
                config.replace(**{name: value})
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    return space


def searched_settings(space: Space) -> list[str]:
    """The names of the settings that are not constants."""
    return [keys[0] for keys, dimension in space.dimensions.items() if dimension.width]


def own_point(space: Mapping[str, object], config: AgentConfig) -> list[dict[str, object]]:
    """The settings of `config` as a first trial, if they lie in the space."""
    parsed = Space.parse(space)
    point = {name: getattr(config, name) for name in searched_settings(parsed)}
    try:
        parsed.point(point)
    except ValueError:
        return []
    return [point]


def _entry(name: str, value: object, kind: object) -> Sequence[object]:
    """A range as a tuple, and all else as a list of choices."""
    if isinstance(value, list):
        if kind not in (int, float, bool) and all(map(is_number, value)):
            return [value]  # one list of widths
        if len(value) == 2 and all(map(is_number, value)):
            raise ValueError(f"{name} = {value} could be a range or two choices: write {_FORMS}")
        return value
    if not isinstance(value, dict):
        return [value]
    if set(value) == {"choices"} and isinstance(value["choices"], list):
        return value["choices"]
    if set(value) - {"log"} != {"low", "high"} or not isinstance(value.get("log", False), bool):
        raise ValueError(f"{name} must be {_FORMS}, not {value!r:.80}")
    if kind not in (int, float):
        raise ValueError(f"{name} is not a number, so it takes choices and not a range")
    if not all(is_number(value[end]) and abs(value[end]) < math.inf for end in ("low", "high")):
        raise ValueError(f"the low and high of {name} must be finite numbers, not {value!r:.80}")
    marks = [int] * (kind is int) + ["log"] * value.get("log", False)
    return value["low"], value["high"], *marks
