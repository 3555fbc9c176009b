"""Where torch keeps what ``get_worker_info`` returns."""

from torch.utils.data import get_worker_info

from mmadapt import _torch


def test_a_process_can_act_as_a_worker(monkeypatch):
    monkeypatch.setattr('torch.utils.data._utils.worker._worker_info', None)
    dataset = [1, 2]
    _torch.act_as_only_worker(dataset)
    info = get_worker_info()
    assert (info.id, info.num_workers) == (0, 1) and info.dataset is dataset
