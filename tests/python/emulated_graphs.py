"""random_graphs.py, with the CPU's tensors going through generated CUDA on the emulator.

LD_LIBRARY_PATH must be the folder of the emulator's library.
"""

# ruff: noqa: E402
import ctypes
import os

import torch  # noqa: F401

# The emulator needs its fake of NCCL, whose name PyTorch's real one has taken.
ctypes.CDLL(f"{os.environ['LD_LIBRARY_PATH']}/../libnccl.so.2", ctypes.RTLD_GLOBAL)

import random_graphs

from tare.torch import kernels
from tare.torch.compiler import region

region.gpu_of = lambda device: 0
kernels.run = lambda gpu, method, *arguments: method(*arguments, (1, 0, 0))
random_graphs.main()
