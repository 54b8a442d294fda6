"""What the errors of CUDA, cuDNN, cuBLAS and NCCL mean. Most are plain RuntimeErrors, told apart by their words."""

import re

from trainer.errors import InputError, PermanentError

NO_MEMORY = re.compile(
    # cuDNN says "unable to find an engine" when no algorithm's workspace fits.
    r"out of memory|unable to find an engine|_STATUS_ALLOC_FAILED|_ALLOCATION_FAILED|can't allocate memory",
    re.IGNORECASE,
)
NO_KERNEL = re.compile(r"no kernel image is available|CUBLAS_STATUS_ARCH_MISMATCH|CUDNN_STATUS_ARCH_MISMATCH")
NCCL_MISUSE = re.compile(r"ncclInvalidUsage|ncclInvalidArgument")
NCCL_OWN_FAULT = re.compile(r"ncclUnhandledCudaError|ncclSystemError|ncclInternalError")
PEER_GONE = re.compile(
    r"remote process exited|connection (closed|reset|refused)|socket closed", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(NO_MEMORY.search(str(error)))
    )


def is_nccls_own(error: BaseException) -> bool:
    """As opposed to NCCL's word that another rank has gone."""
    text = str(error)
    return bool(NCCL_MISUSE.search(text) or (NCCL_OWN_FAULT.search(text) and not PEER_GONE.search(text)))


def as_permanent(error: BaseException) -> PermanentError | None:
    """For the faults that another attempt on the same image and machine would meet again."""
    text = " ".join(str(error).split())[:600]
    if NO_KERNEL.search(text):
        return InputError(
            "This build of PyTorch has no code for this GPU. Choose other hardware, or a training image with a "
            f"newer CUDA build. CUDA said: {text}"
        )
    if NCCL_MISUSE.search(text):
        return PermanentError(
            "NCCL refused how the GPUs are set up. Give each process a GPU of its own (processes_per_replica=auto), "
            f"and check any NCCL_ variables in the image. NCCL said: {text}"
        )
    return None
