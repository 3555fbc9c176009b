"""C source for the functions of CUDA, cuBLAS, cuDNN, NCCL and NVML that have no work to do."""

import re

# The functions that only give texts and versions are left to NVIDIA's own libraries.
_NEEDS_A_CARD = re.compile(
    r'(?!.*Get(Error|LastError|Status|Version|Property|CudartVersion))'
    r'(__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas|cudnn|nccl)'
)
# torch finds these by name, so no library lists them among its needs.
_LOOKED_UP = (
    *('cuMemMap', 'cuMemSetAccess', 'nvmlInit', 'nvmlInit_v2', 'nvmlDeviceGetGpuFabricInfoV'),
    *('nvmlDeviceGetHandleByPciBusId_v2', 'nvmlSystemGetCudaDriverVersion_v2'),
    *('nvmlDeviceGetNvLinkRemoteDeviceType', 'nvmlDeviceGetNvLinkRemotePciInfo_v2'),
)

# What a function writes through its arguments, where {0} and {1} stand for two in a row.
_ZERO = '*(int *){0} = 0;'
_NO_BYTES = '*(size_t *){0} = 0;'
_HANDLE = 'static char handle; *(void **){0} = &handle;'
_ONE_HEURISTIC = 'memset({0}, 0, 96); *(int *){1} = 1;'
# cuDNN's struct has 48 bytes, and its seventh int says that the algorithm is deterministic.
_ONE_ALGORITHM = '*(int *){0} = 1; memset({1}, 0, 48); ((int *){1})[6] = 1;'

# The position of a function's first result among its arguments, and what it writes there.
_RESULTS = {
    'cudaStreamGetPriority': (1, _ZERO),
    'cudaStreamIsCapturing': (1, _ZERO),
    'cudaStreamGetCaptureInfo': (1, _ZERO),
    'cudaStreamGetCaptureInfo_v2': (1, _ZERO),
    'cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags': (0, '*(int *){0} = 2;'),
    'cuCtxGetCurrent': (0, _HANDLE),
    'cuDeviceGetAttribute': (0, _ZERO),
    'nvmlDeviceGetComputeRunningProcesses': (1, _ZERO),
    'cublasCreate_v2': (0, _HANDLE),
    'cublasLtCreate': (0, _HANDLE),
    'cublasLtMatmulAlgoGetHeuristic': (8, _ONE_HEURISTIC),
    'cudnnCreate': (0, _HANDLE),
    'cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize': (8, _NO_BYTES),
    'cudnnGetBatchNormalizationBackwardExWorkspaceSize': (10, _NO_BYTES),
    'cudnnGetBatchNormalizationTrainingExReserveSpaceSize': (5, _NO_BYTES),
    'ncclCommInitRank': (0, _HANDLE),
    'ncclCommInitRankConfig': (0, _HANDLE),
    'ncclCommGetAsyncError': (1, _ZERO),
}
for _pass in ('Forward', 'BackwardData', 'BackwardFilter'):
    _RESULTS[f'cudnnGetConvolution{_pass}Algorithm_v7'] = (6, _ONE_ALGORITHM)
    _RESULTS[f'cudnnFindConvolution{_pass}AlgorithmEx'] = (9, _ONE_ALGORITHM)
    _RESULTS[f'cudnnGetConvolution{_pass}WorkspaceSize'] = (6, _NO_BYTES)


# NCCL is right for one rank alone, where only a gather has anything to move.
_ALL_GATHER = """
int ncclAllGather(const void *own, void *gathered, size_t count, int type) {
  static const size_t bytes_of_type[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  memmove(gathered, own, count * bytes_of_type[type]);
  return 0;
}"""


def source(needed, defined):
    """Stubs for the symbols that torch has ``needed``, except those that native/ has defined."""
    names = {*filter(_NEEDS_A_CARD.match, needed), *_LOOKED_UP, *_RESULTS} - defined
    lines = ['#include <string.h>', _ALL_GATHER]
    for name in sorted(names - {'ncclAllGather'}):
        position, body = _RESULTS.get(name, (0, ''))
        arguments = [f'a{n}' for n in range(position + 2)]
        signature = ', '.join(f'void *{each}' for each in arguments)
        lines.append(f'int {name}({signature}) {{ {body.format(*arguments[-2:])} return 0; }}')
    return '\n'.join(lines)
