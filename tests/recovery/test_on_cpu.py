"""A sample that never fits the device is evaluated on the CPU.

The device is emulated: a tensor of doubles counts as on it, so torch refuses to mix the two kinds
as it would two devices. test_gpu.py has the real thing.
"""

import pytest
import torch
from mmengine.structures import BaseDataElement

from mmadapt._recovery.errors import OOMRecoveryError
from mmadapt._recovery.steps import on_cpu
from tests.recovery import toy
from tests.recovery.toy import Toy, largest_difference, train


@pytest.fixture(autouse=True)
def emulated_device(monkeypatch):
    monkeypatch.setattr(on_cpu, 'is_on_device', lambda tensor: tensor.dtype == torch.double)
    monkeypatch.setattr(on_cpu, 'to_cpu', torch.Tensor.float)
    monkeypatch.setattr(on_cpu, 'to_device', lambda tensor, like: tensor.double())


class OnDevice(Toy):
    def __init__(self, too_large=(), has_cpu_kernels=True):
        super().__init__()
        self.double()
        self.too_large, self.has_cpu_kernels = too_large, has_cpu_kernels
        self.mixers, self.cache = (torch.eye(6).double(),), {}

    def forward(self, inputs, data_samples, mode):
        dtype = self.head.weight.dtype
        if mode == 'predict' and dtype == torch.double:
            if any(sample.index in self.too_large for sample in data_samples):
                raise torch.cuda.OutOfMemoryError('simulated')
        elif mode == 'predict' and not self.has_cpu_kernels:
            raise NotImplementedError('no kernel')
        inputs = torch.stack(inputs).to(dtype) @ self.mixers[0]
        inputs = inputs @ self.cache.setdefault(len(inputs), torch.eye(6, dtype=dtype))
        outputs = super().forward(inputs, data_samples, mode)
        for each in outputs[:-1] if mode == 'predict' else ():
            each.mask = torch.zeros(2, dtype=dtype)
        return outputs


@pytest.mark.parametrize(('remedy', 'size'), [('auto', 7), ('split', 7), ('exact', 1)])
def test_every_sample_is_counted_and_training_goes_on_as_before(tmp_path, remedy, size):
    def run(*too_large):
        options = dict(toy.evaluation('val'), train_cfg=dict(by_epoch=True, max_epochs=2))
        options['val_dataloader'].update(batch_size=size)
        return train(tmp_path, OnDevice(too_large), remedy=remedy, **options)

    whole, short = run(), run(0, 3, 20)
    assert len(short.trace.said('ran on the CPU')) == 2 * 3
    assert len(short.trace.said('The sample is images/3.jpg')) == 2
    assert largest_difference(short, whole) == 0
    assert short.val() == pytest.approx(whole.val(), abs=1e-6)


def test_a_batch_that_cannot_be_split_goes_to_the_cpu_whole(tmp_path):
    class Joint(OnDevice):
        def val_step(self, data):
            return [*super().val_step(data)[:-1], BaseDataElement(index=99, error=0.0)]

    def run(*too_large):
        return toy.make_runner(tmp_path, Joint(too_large), **toy.evaluation('val')).val()

    assert run(8) == pytest.approx(run(), abs=1e-6)


def test_a_model_that_cannot_run_there_stops_with_the_samples_name(tmp_path):
    model = OnDevice([8], has_cpu_kernels=False)
    parameters = list(model.parameters())
    with pytest.raises(OOMRecoveryError, match=r'CPU it fails: no kernel.*images/8\.jpg.*Saved'):
        train(tmp_path, model, **toy.evaluation('val'))
    assert all(ours is theirs for ours, theirs in zip(parameters, model.parameters()))


def test_a_metric_gets_such_a_sample_on_the_cpu(tmp_path):
    class Overlaps(toy.Errors):
        def process(self, data_batch, data_samples):
            super().process(data_batch, data_samples)
            if any(s['index'] == 8 and s['mask'].dtype == torch.double for s in data_samples):
                raise torch.cuda.OutOfMemoryError('simulated')

    def run(metric):
        options = dict(toy.evaluation('val'), val_evaluator=dict(type=metric))
        return toy.make_runner(tmp_path, OnDevice(), **options).val()

    assert run(Overlaps) == run(toy.Errors)
