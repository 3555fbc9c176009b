import re

import pytest

from mmadapt import AutoBatchSizeHook


@pytest.mark.parametrize(
    ('name', 'value', 'allowed'),
    [
        ('mode', 'fast', "'full', 'safe', 'none'"),
        ('mode', True, "'full', 'safe', 'none'"),
        ('memory_limit', '8 gigs', "'8GiB'"),
        ('memory_limit', -1, 'positive'),
        ('memory_fraction', 90, 'at most 1'),
        ('memory_fraction', 0, 'above 0'),
        ('memory_fraction', None, 'above 0'),
        ('min_batch_size', 0, 'at least 1'),
        ('max_batch_size', 2.5, 'whole number'),
        ('multiple_of', True, 'whole number'),
        ('max_scale', 0.5, 'at least 1'),
        ('max_scale', 'lots', 'number'),
        ('lr_scaling', 'square', "'sqrt', 'linear', 'none'"),
        ('base_batch_size', [16], 'whole number'),
    ],
)
def test_a_bad_option_is_named_with_its_value_and_what_is_allowed(name, value, allowed):
    with pytest.raises(ValueError, match=re.escape(f'{name}={value!r}')) as caught:
        AutoBatchSizeHook(**{name: value})
    assert allowed in str(caught.value)


def test_bounds_that_exclude_each_other_are_named():
    with pytest.raises(ValueError, match='max_batch_size=7 must be at least 8'):
        AutoBatchSizeHook(min_batch_size=5, max_batch_size=7, multiple_of=4)


def test_options_are_read_as_people_type_them():
    typed = dict(mode=' Full', memory_limit='8 GB', max_batch_size='1e3', max_scale='None')
    clean = dict(mode='full', memory_limit=8 * 10**9, max_batch_size=1000, max_scale=None)
    first = AutoBatchSizeHook(**typed, lr_scaling=None, multiple_of=8.0, memory_fraction='0.8')
    second = AutoBatchSizeHook(**clean, lr_scaling='none', multiple_of=8, memory_fraction=0.8)
    assert vars(first) == vars(second)
