import pytest

from replaykit.snapshot import FormatError
from replaykit.snapshot.versions import Format, unchanged

SHAPE = Format("shape", 3, (lambda state: {"sides": [state["side"]] * 2}, unchanged))


@pytest.mark.parametrize(
    "state",
    [{"version": 1, "side": 4}, {"version": 2, "sides": [4, 4]}, {"version": 3, "sides": [4, 4]}],
)
def test_every_version_reads_as_the_current_one(state):
    before = dict(state)
    assert SHAPE.upgrade(state) == {"version": 3, "sides": [4, 4]}
    assert state == before


def test_a_newer_version_asks_for_an_upgrade():
    with pytest.raises(FormatError, match="format version 4, newer than 3: upgrade replaykit"):
        SHAPE.upgrade({"version": 4})


@pytest.mark.parametrize("state", [[], {}, *({"version": v} for v in (0, "1", True, 1.5, None))])
def test_a_state_without_a_version_is_refused(state):
    with pytest.raises(FormatError, match="not a saved shape"):
        SHAPE.upgrade(state)


def test_a_writer_stamps_the_current_version():
    assert SHAPE.stamp({"a": 1}) == {"version": 3, "a": 1}


def test_a_new_version_needs_its_migration():
    with pytest.raises(ValueError, match="needs 1 migrations"):
        Format("shape", 2)
