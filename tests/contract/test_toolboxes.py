"""The private names of the toolboxes that mmadapt relies on."""

import importlib
import inspect

import pytest
import torch
from mmengine.logging import MessageHub

from mmadapt._loading.fast.digests import DIGESTS
from mmadapt._loading.fast.known import digest_of, name_of
from mmadapt._loading.fast.pipeline import HOLDERS, TWINS
from tests.stack import HAS_OPS


@pytest.mark.ops
def test_yolox_resizes_a_batch_to_a_size_that_it_keeps():
    from mmdet.models import BatchSyncRandomResize

    resize = BatchSyncRandomResize(random_size_range=(64, 96), interval=10, size_divisor=32)
    assert (resize._random_size_range, resize._size_divisor) == ((2, 3), 32)
    resize._input_size = (96, 96)
    MessageHub.get_current_instance().update_info('iter', 0)
    inputs, _ = resize(torch.zeros(1, 3, 64, 64), [])
    assert inputs.shape[-2:] == (96, 96)


def test_the_attributes_that_rules_and_requirements_name():
    from mmpretrain.models import CAE, VQKD
    from mmpretrain.models.heads import ITCHead
    from mmpretrain.models.utils import CosineEMA

    assert ITCHead(embed_dim=2, queue_size=12).queue_size == 12
    assert CosineEMA(torch.nn.Identity(), end_momentum=0.5).end_momentum == 0.5
    assert 'self.momentum = base_momentum' in inspect.getsource(CAE.__init__)
    assert 'self.quantize = NormEMAVectorQuantizer' in inspect.getsource(VQKD.__init__)


@pytest.mark.parametrize('name', sorted({*TWINS, *HOLDERS, *DIGESTS}))
def test_the_stock_transforms_are_those_that_the_fast_ones_imitate(name):
    """On a new release: read what changed, and add the digest to _loading/fast/digests.py."""
    package, _, short = name.partition('.')
    if package == 'mmdet' and not HAS_OPS:
        pytest.skip("needs mmcv's compiled ops")
    modules = dict(mmcv='mmcv.transforms', mmengine='mmengine.dataset')
    module = importlib.import_module(modules.get(package, f'{package}.datasets'))
    if short.endswith('Boxes'):
        module = importlib.import_module('mmdet.structures.bbox')
    stock = getattr(module, short, None) or getattr(module.transforms, short)
    assert name_of(stock) == name
    assert digest_of(stock, TWINS[name].relies_on if name in TWINS else ()) in DIGESTS[name]
