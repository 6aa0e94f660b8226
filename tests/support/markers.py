"""Skip markers and device parameters for tests that need optional hardware, packages or data."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.paths import SHARED

needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the public data in ../shared is absent")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CUDA = pytest.param("cuda", marks=[needs_cuda, pytest.mark.gpu])
DEVICES = ["cpu", CUDA, pytest.param("mps", marks=needs_mps)]
