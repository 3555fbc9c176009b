"""The manual's config snippets run, its links lead somewhere, and its messages exist."""

import ast
import re
from pathlib import Path

import pytest
from mmengine import Config

from mmadapt._cli.lr_trace import trace_lrs
from tests.batch.toys import Run, epoch_recipe

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob('*.md'), *ROOT.glob('docs/**/*.md'), *ROOT.glob('configs/*.md')])
SNIPPETS = [
    pytest.param(code, id=f'{page.stem}-{number}')
    for page in PAGES
    for number, code in enumerate(re.findall(r'```python\n(.*?)```', page.read_text(), re.S))
    if re.search(r'^(custom_hooks|default_hooks|param_scheduler|custom_imports) =', code, re.M)
]


@pytest.mark.parametrize('code', SNIPPETS)
def test_a_config_snippet_runs(tmp_path, code):
    code = re.sub(r"cache_dir='[^']*'", f"cache_dir='{tmp_path}/cache'", code)
    settings = Config.fromstring(code, '.py').to_dict()
    if 'param_scheduler' in settings:
        cfg = {**epoch_recipe().to_dict(), 'train_cfg': dict(max_epochs=120), **settings}
        lrs = list(trace_lrs(cfg, epoch_length=100)['lr'])
        assert 0 <= min(lrs) < max(lrs)
    else:
        # The test process itself may be larger than an example's limit.
        for hook in settings.get('custom_hooks', []):
            if 'memory_limit' in hook:
                hook['memory_limit'] = '1TiB'
        runner = Run(epoch_recipe(**settings), tmp_path).runner
        assert runner.epoch == runner.max_epochs


def anchors(page):
    titles = re.findall(r'^#+ (.+)', page.read_text(), re.M)
    return {re.sub(r'[^\w\- ]', '', title).lower().replace(' ', '-') for title in titles}


@pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r'\]\((?!https?:)([^)]+)\)', page.read_text()):
        name, _, anchor = link.partition('#')
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def messages():
    """Each string in the source, with ``...`` for what it fills in."""
    for path in (ROOT / 'mmadapt').rglob('*.py'):
        for node in ast.walk(ast.parse(path.read_text())):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            yield ''.join(str(p.value) if isinstance(p, ast.Constant) else '...' for p in parts)


def test_troubleshooting_quotes_only_what_the_source_says():
    quoted = re.findall(r'^### "(.+)"$', (ROOT / 'docs/troubleshooting.md').read_text(), re.M)
    source = '\n'.join(messages())
    assert len(quoted) > 20 and not [each for each in quoted if each not in source]
