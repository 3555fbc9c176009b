import tempfile

import torch

from mmadapt._batch.probe.samples import SampleFile


def test_a_sample_of_an_in_memory_data_set_is_shelved_without_the_rest_and_comes_back_fresh():
    images = torch.rand(1000, 3, 8, 6)
    dataset = [dict(inputs=image) for image in images]
    with tempfile.TemporaryFile() as file:
        sample_file = SampleFile(file)
        sample = sample_file.store(7, dataset[7])
        assert (sample.height, sample.width, sample.tensor_bytes) == (8, 6, 576)
        assert file.tell() < 2000
        sample_file.fetch(sample)['inputs'].zero_()
        assert torch.equal(sample_file.fetch(sample)['inputs'], images[7])
