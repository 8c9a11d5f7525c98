"""What the compiler needs to know about the hardware that a kernel will run on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    # These are constants rather than measurements, so that results don't depend on the thread count.
    parallelism: int  # independent pieces of work that keep the machine busy
    piece: int  # the fewest elements worth making a piece of
    columns: int  # how many neighbouring columns one piece reduces together
    ordered_stores: bool  # a scatter's stores can be made in order
    small_matrix: int  # the longest side of matrices whose stacks are faster to multiply without the library
    short_run: int  # bytes: memory is slow to give scattered runs of no more


CPU = Target(parallelism=64, piece=1 << 15, columns=1024, ordered_stores=True, small_matrix=16, short_run=512)
GPU = Target(parallelism=2048, piece=1 << 13, columns=128, ordered_stores=False, small_matrix=4, short_run=0)


@dataclass(frozen=True)
class Options:
    device: str = "cpu"  # where values that could be made anywhere are made
    host: Target = CPU  # Triton's interpreter runs GPU kernels on host memory
    deterministic: bool = False
    any_shape: bool = False  # sizes are launch parameters, so that other shapes can run the same machine code

    def target(self, device: str | None) -> Target:
        return self.host if (device or self.device) == "cpu" else GPU


@dataclass(frozen=True)
class Card:
    """The limits of one GPU and its driver."""

    capability: int
    shared_bytes: int  # for one program
    cuda_major: int  # of the driver


ABSENT_CARD = Card(capability=90, shared_bytes=227 << 10, cuda_major=12)  # an H100: compiled for when there is no GPU
