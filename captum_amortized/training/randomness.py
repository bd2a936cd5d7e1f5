"""Random numbers that repeat, and leave the user's own sequences undisturbed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from captum_amortized.files.packing import digest


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, then restore them. Some Captum methods draw from NumPy's."""
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=_gpus()):
        reseed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)


def reseed(seed: int) -> None:
    """Seed the global generators for good. This belongs inside a ``seeded`` block."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    if _gpus():
        torch.cuda.manual_seed_all(seed)


def generator_states() -> list[Any]:
    """Where the global generators stand, as tensors and plain values."""
    name, keys, *rest = np.random.get_state()
    numpy_state = [name, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest]
    return [numpy_state, torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus())]


def restore_generators(states: list[Any]) -> None:
    """Put them back there. This belongs inside a ``seeded`` block."""
    (name, keys, position, has_normal, normal), cpu_state, *gpu_states = states
    np.random.set_state((name, keys.numpy().astype(np.uint32), position, has_normal, normal))
    torch.set_rng_state(cpu_state)
    for gpu, state in zip(_gpus(), gpu_states, strict=False):
        torch.cuda.set_rng_state(state, gpu)


def random_state() -> str:
    """A value that changes whenever a global generator is drawn from."""
    return digest(generator_states())


def _gpus() -> list[int]:
    return list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
