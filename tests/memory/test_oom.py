import errno

import pytest
import torch

from mmadapt._memory.oom import MemoryLimitError, is_out_of_memory


@pytest.mark.parametrize(
    'error',
    [
        torch.cuda.OutOfMemoryError('whatever it says'),
        MemoryError(),
        MemoryLimitError('over'),
        OSError(errno.ENOMEM, 'Cannot allocate memory'),
        RuntimeError('CUDA error: out of memory\nCUDA kernel errors might be reported later'),
        RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`'),
        RuntimeError('cuDNN error: CUDNN_STATUS_ALLOC_FAILED'),
        RuntimeError('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED'),
        RuntimeError('FIND was unable to find an engine to execute this computation'),
        RuntimeError('Unable to find a valid cuDNN algorithm to run convolution'),
        RuntimeError('MPS backend out of memory (MPS allocated: 17.00 GB)'),
        RuntimeError('Invalid buffer size: 36.00 GB'),
        RuntimeError('XPU out of memory. Tried to allocate 2.00 GiB'),
        RuntimeError('Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)'),
        RuntimeError('std::bad_alloc'),
        RuntimeError(
            'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830'
        ),
        RuntimeError('could not create a primitive'),
    ],
    ids=repr,
)
def test_every_spelling_counts(error):
    assert is_out_of_memory(error)


@pytest.mark.parametrize(
    'error',
    [
        RuntimeError('CUDA error: an illegal memory access was encountered'),
        RuntimeError('could not create a primitive descriptor for a convolution'),
        RuntimeError('libgomp.so: cannot allocate memory in static TLS block'),
        ValueError('the label "out of memory" is unknown'),
        OSError(errno.ENOSPC, 'No space left on device'),
        RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "PeerToPeerAccess.cpp":83'),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
def test_other_errors_do_not(error):
    assert not is_out_of_memory(error)


def test_the_real_cpu_allocator_counts():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)


def test_a_cause_counts_but_a_fault_in_a_handler_does_not():
    wrapped, fault = ValueError('in the head'), KeyError('in the handler')
    wrapped.__cause__ = fault.__context__ = MemoryError()
    assert is_out_of_memory(wrapped)
    assert not is_out_of_memory(fault)


def test_a_cycle_of_causes_ends():
    error = ValueError()
    error.__cause__ = error
    assert not is_out_of_memory(error)
