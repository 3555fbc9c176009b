import pytest

from tools.audit_recipe_batches import CASES, audit, config_files

FILES = config_files()


@pytest.mark.parametrize(
    'name',
    [
        'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
        'mmpretrain::resnet/resnet50_8xb32_in1k.py',
        'mmseg::pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py',
        # It has auto_scale_lr on, and a batch size that is not the recipe's.
        'mmaction::recognition/uniformerv2/uniformerv2-base-p16-res224_clip_8xb32-u8_kinetics400-rgb.py',
    ],
)
def test_an_upstream_recipe_keeps_its_batch_and_lr_on_any_number_of_devices(name):
    verdicts = audit(FILES[name])[1]
    assert verdicts == dict.fromkeys(verdicts, ('right', ''))
    assert {*CASES, 'flattened', 'finetune at 1/100'} <= {*verdicts}
