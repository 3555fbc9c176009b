import pytest

from mmadapt._core.sizes import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ('typed', 'size'),
    [
        (1024, 1024),
        (1e9, 10**9),
        ('1e9', 10**9),
        ('8GiB', 8 * 2**30),
        ('8 GB', 8 * 10**9),
        (' 8 gb ', 8 * 10**9),
        ('512M', 512 * 2**20),
        ('1.5Gi', 3 * 2**29),
        ('.5 TB', 5 * 10**11),
        ('1_000 bytes', 1000),
    ],
)
def test_sizes_are_read_as_people_type_them(typed, size):
    assert parse_bytes(typed, 'limit') == size


@pytest.mark.parametrize('typed', ['', 'lots', '8 GiBs', '1,5GB', -1, 0, 0.5, True, float('inf')])
def test_a_bad_size_names_the_option_and_its_value(typed):
    with pytest.raises(ValueError, match=f'limit={typed!r} is not a size'):
        parse_bytes(typed, 'limit')


def test_zero_is_a_size_only_where_it_is_allowed():
    assert parse_bytes('0', 'budget', allow_zero=True) == 0


def test_sizes_are_written_in_binary_units():
    assert [format_bytes(n) for n in (12, 5 * 2**20, 3 * 2**29)] == ['12 B', '5 MiB', '1.50 GiB']
