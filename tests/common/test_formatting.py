import pytest

from stepwatch.common.formatting import byte_size, duration, printable, rank_list


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 µs"),
        (0.000217, "217 µs"),
        (0.0009999, "1.0 ms"),
        (0.118, "118 ms"),
        (0.9999, "1.0 s"),
        (48, "48 s"),
        (59.7, "1m00s"),
        (161, "2m41s"),
        (7500, "2h05m"),
        (200_000, "2d07h"),
    ],
)
def test_duration(seconds, text):
    assert duration(seconds) == text


def test_byte_size():
    sizes = [0, 999.9, 26_214_400, 3e15]
    assert list(map(byte_size, sizes)) == ["0 B", "1 kB", "26.2 MB", "3,000.0 TB"]


def test_rank_list():
    assert rank_list([1]) == "rank 1"
    assert rank_list([7, 0, 2, 3, 4, 5, 6]) == "ranks 0, 2-7"
    assert rank_list(range(0, 1024, 2), most_runs=2) == "ranks 0, 2 and 510 more"


def test_printable_spells_out_control_characters_and_keeps_the_rest():
    assert printable("größe \x1b[2J\n\udcff") == r"größe \x1b[2J\n\udcff"
