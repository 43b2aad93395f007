"""Where and how a run computes: the `Backend` value, CUDA graphs, transfers, the machine and distributed runs."""

import dataclasses

import torch

from fastrl.backend.graphs import Graphs

__all__ = ["Backend"]


@dataclasses.dataclass(frozen=True)
class Backend:
    """Chooses the code path of everything that is built with it. Each run has its own.

    Attributes:
        device: Holds the networks, and the tensors that envs return.
        kernels: Whether numba kernels stand in for the torch code that they are tested against. They need the CPU.
        static_shapes: Whether to avoid read-backs and shapes that depend on data, even at the cost of needless work.
        threads: How many threads a kernel may spread its work over.
        graphs: Captures or compiles the functions that run again and again on a GPU.
    """

    device: torch.device
    kernels: bool
    static_shapes: bool
    threads: int = 1
    graphs: Graphs = dataclasses.field(default_factory=Graphs)

    @classmethod
    def of(cls, device: torch.device | str = "cpu", threads: int = 1, graphs: Graphs | None = None) -> "Backend":
        """Returns the fastest backend for a device: kernels on the CPU, and torch with static shapes elsewhere."""
        on_cpu = torch.device(device).type == "cpu"
        return cls(torch.device(device), on_cpu, not on_cpu, threads, graphs or Graphs())

    def with_threads(self, threads: int) -> "Backend":
        """Returns the same backend with another number of threads."""
        return dataclasses.replace(self, threads=threads)


CPU = Backend.of("cpu")
TORCH_CPU = Backend(CPU.device, kernels=False, static_shapes=True)  # runs on the CPU the code that a GPU would run
