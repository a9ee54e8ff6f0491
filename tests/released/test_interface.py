"""A program that was written against a release keeps working."""

from tests.released.cases import FORMAT_1
from tests.released.interface import broken, promises


def test_every_released_name_argument_flag_key_and_column_is_kept(blank_charts):
    assert broken((FORMAT_1 / "interface.txt").read_text().splitlines(), promises()) == []


def test_what_counts_as_a_break():
    released = ["f exists", "f takes a at 0", "f needs a", "f takes b", "f defaults to b=1"]
    eased = ["f exists", "f takes a at 0", "f defaults to a=0", "f takes b at 1", released[-1]]
    assert broken(released, [*eased, "g exists", "g needs c"]) == []
    assert broken(released, [*released, "f needs c"]) == ["f needs c"]
    renamed = [line.replace("b", "c") for line in released]
    assert broken(released, renamed) == ["f defaults to b=1", "f takes b"]
