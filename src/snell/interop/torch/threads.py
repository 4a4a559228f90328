"""Lets a program on the CPU run on PyTorch's own threads."""

import multiprocessing
import os

import torch

from snell.backends.cpu.engine import CpuEngine
from snell.backends.cpu.pool import Team
from snell.driver.program import Program

_FIRST_PROCESS = os.getpid()


def share(program: Program) -> None:
    engine = program._engine
    if not isinstance(engine, CpuEngine) or _is_forked():
        return
    if 1 < engine.threads == torch.get_num_threads() and torch._C.has_openmp:
        engine.team = Team.of(torch._C.__file__)


def _is_forked() -> bool:
    """OpenMP hangs in the child of a process that has used it."""
    is_worker = multiprocessing.parent_process() is not None
    by_fork = multiprocessing.get_start_method(allow_none=True) in ("fork", None)
    return os.getpid() != _FIRST_PROCESS or (is_worker and by_fork)
