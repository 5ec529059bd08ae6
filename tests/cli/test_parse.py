from dataclasses import dataclass

import pytest

from replaykit.cli._parse import parse


@dataclass
class Options:
    steps: int = 1
    limit: int | None = None
    hidden: tuple[int, ...] = ()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, 10**6) for text in ("1000000", "1_000_000", "1e6", "1E+6", "1000000.0")),
        ("2.5e5", 250_000),
        ("-3", -3),
        ("9007199254740993", 2**53 + 1),
        ("1e23", 10**23),
    ],
)
def test_whole_numbers_are_read_exactly_wherever_they_stand(text, value):
    argv = ["--steps", text, "--limit", text, "--hidden", "8", text]
    assert parse(Options, argv, "test") == Options(value, value, (8, value))


@pytest.mark.parametrize("flag", ["--steps", "--limit"])
@pytest.mark.parametrize("text", ["1.5", "1e-3", "nan", "inf", "1,000", "", "1e999999999", "10k"])
def test_other_numbers_are_refused_by_the_name_of_their_flag(flag, text):
    with pytest.raises(ValueError, match=flag):
        parse(Options, [flag, text], "test")
