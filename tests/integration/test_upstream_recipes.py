import random

import numpy as np

from tools import audit_settings
from tools.audit_recipes import audit, config_files, difference

FILES = config_files()


def test_a_seeded_sample_of_upstream_recipes_is_rescaled_rightly():
    verdicts = {name: audit(FILES[name]) for name in random.Random(0).sample(sorted(FILES), 12)}
    trained = {name: verdict for name, verdict in verdicts.items() if verdict[0] != 'skipped'}
    assert len(trained) >= 10
    assert trained == dict.fromkeys(trained, ('right', ''))


def test_a_flexible_runner_recipe_is_refused_with_the_reason():
    verdict, reason = audit(
        FILES['mmpretrain::mae/benchmarks/vit-huge-p14_8xb128-ds-coslr-50e_in1k.py']
    )
    assert verdict == 'refused' and 'FlexibleRunner' in reason


def test_the_audit_notices_a_stale_warmup_a_wrong_height_and_a_wrong_length():
    def warmup(steps, length):
        return np.minimum(np.arange(1, length + 1) / steps, 1)

    original = warmup(400, 4000)
    assert difference(original, warmup(100, 1000), 4) is None
    assert 'step' in difference(original, warmup(400, 1000), 4)
    assert 'step' in difference(original, 1.05 * warmup(100, 1000), 4)
    assert 'samples' in difference(original, warmup(100, 4000), 4)


def test_every_setting_in_the_toolboxes_sources_is_in_the_table_or_harmless():
    assert audit_settings.audit() == []


def test_the_audit_of_the_sources_notices_a_hook_an_argument_a_key_and_a_clock():
    source = """
@HOOKS.register_module()
class NewHook(Hook):
    pass

class NewHead(BaseModule):
    def __init__(self, channels, ramp_iters=9):
        self.every = self.train_cfg.mining.update_interval
        self.now = hub.get_info('iter')
"""
    assert audit_settings.uncovered(source) == [
        'NewHook',
        'NewHead.update_interval',
        'NewHead.ramp_iters',
        'NewHead.<iter>',
    ]
