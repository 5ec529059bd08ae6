from tests.fuzzing import run_fuzzer


def test_damage_under_valid_checksums_is_refused_or_harmless():
    run_fuzzer("tests.folders.fuzz", 150, more_than=20)
