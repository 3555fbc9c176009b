import argparse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import DictAction

from mmadapt._cli.options import parse_value

HOOK = dict(type='mmadapt.AutoBatchSizeHook', mode='safe')


@pytest.mark.parametrize(
    'text',
    [
        *['3', '1e-3', 'True', 'false', 'None', '', 'a,b', '[1, 2]', '[(1,2),(3,4)]', '()'],
        *['8 GB', "'quoted'", 'a=b', 'img_{:05}.jpg', '{}.png', 'predict(x)', 's3://a/b'],
    ],
)
def test_values_without_a_dict_are_read_as_upstream_reads_them(text):
    parser = argparse.ArgumentParser()
    parser.add_argument('options', nargs='+', action=DictAction)
    assert repr(parse_value(text)) == repr(parser.parse_args([f'key={text}']).options['key'])


@pytest.mark.parametrize(
    'text',
    [
        "[dict(type='mmadapt.AutoBatchSizeHook', mode='safe')]",
        '[dict(type=mmadapt.AutoBatchSizeHook,mode=safe)]',
        '[ dict( type = "mmadapt.AutoBatchSizeHook" , mode = safe , ) , ]',
        '"[dict(type=mmadapt.AutoBatchSizeHook,mode=safe)]"',
        '[{"type": "mmadapt.AutoBatchSizeHook", "mode": "safe"}]',
    ],
)
def test_a_list_of_hooks_is_read_however_it_is_quoted(text):
    assert parse_value(text) == [HOOK]


def test_bare_values_in_a_dict_keep_their_meaning():
    text = 'dict(a=8 GiB, b=/my data/x, c=None, d=1e9, e=-2, f=true, g=(1,), h="3", i="a,b)")'
    assert parse_value(text) == dict(
        a='8 GiB', b='/my data/x', c=None, d=1e9, e=-2, f=True, g=(1,), h='3', i='a,b)'
    )


def test_dicts_separated_by_commas_are_a_list():
    assert parse_value('dict(a=1),dict(b=2)') == [dict(a=1), dict(b=2)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text('ab ,=()[]{}:', max_size=6),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from('xyz'), inner),
        max_leaves=8,
    )
)
def test_a_printed_dict_reads_back(value):
    assert parse_value(repr({'key': value})) == {'key': value}


def test_code_is_never_evaluated(project, refusal):
    line = refusal('train', 'toy.py', '--cfg-options', "a=dict(b=open('made', 'w'))")
    assert 'cannot read' in line
    assert not (project / 'made').exists()


@pytest.mark.parametrize(
    ('pair', 'cause'),
    [
        ('max_epochs', 'is not KEY=VALUE'),
        ('=3', 'is not KEY=VALUE'),
        ('a..b=3', 'is not KEY=VALUE'),
        ('custom_hooks[0].mode=safe', 'is not KEY=VALUE'),
        ('a=[1,(2]', 'brackets do not match'),
        ('a=[dict(type=X,', 'expected name=value at the end'),
        ('a=[dict(type=X)', "expected ',' or ']' at the end"),
        ('a=dict(type=)', 'expected a value'),
        ('a=dict(b=1))', 'expected the end'),
    ],
)
def test_a_malformed_pair_is_named(refusal, pair, cause):
    line = refusal('train', 'toy.py', '--cfg-options', pair)
    assert pair in line
    assert cause in line
