from types import SimpleNamespace

import pytest
from mmaction.datasets import transforms
from mmengine.dataset import Compose

from mmadapt._engine.datasets import decodes_video


class OwnDecode(transforms.PyAVDecode):
    pass


@pytest.mark.parametrize(
    ('decoder', 'expected'),
    [(transforms.DecordDecode, True), (OwnDecode, True), (transforms.RawFrameDecode, False)],
)
def test_extracted_frames_are_no_video(decoder, expected):
    assert decodes_video(SimpleNamespace(pipeline=Compose([decoder()]))) is expected
