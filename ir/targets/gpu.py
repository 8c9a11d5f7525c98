"""The GPU's table, measured on an H100. A program is one block of threads, and costs are in additions."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fusee.ir.targets.target import Target

WARP = 32  # threads
MOST_WARPS = 32  # in a program


@dataclass(frozen=True)
class Card:
    """The limits of one GPU and its driver."""

    capability: int
    shared_bytes: int  # for one program
    cuda_major: int  # of the driver

    @property
    def starts_early(self) -> bool:
        """Whether a kernel can be set up while the one before it in a stream ends, which saves a microsecond or two."""
        return self.capability >= 90

    @property
    def has_quick_bfloat16(self) -> bool:
        """Whether its tensor cores are over six times as quick as its float32 arithmetic, as in data centres."""
        return self.capability in (80, 90, 100, 103)


ABSENT_CARD = Card(capability=90, shared_bytes=227 << 10, cuda_major=12)  # an H100: compiled for when there is no GPU


class Shape(NamedTuple):
    """A reduction's block."""

    rows: int  # points of the parallel axes
    length: int  # points of the reduced axes
    per_thread: int


class Tile(NamedTuple):
    """A product's block."""

    rows: int
    columns: int
    terms: int  # in each trip
    stages: int  # trips whose loads are under way at once
    warp_rows: int = 16  # that each warp takes
    registers: int | None = None  # for each thread, at most


@dataclass(frozen=True, eq=False, kw_only=True)
class Gpu(Target):
    stores_in_order: bool = False
    queues_launches: bool = True
    peels_guards: bool = False
    vectorises_one_axis: bool = False
    scans_in_blocks: bool = True
    splits_over_capacity: bool = True
    pieces_span_stacks: bool = False
    needs_even_stacks: bool = True
    matches_library: bool = False
    splits_float32: bool = True
    calls_numpy: bool = False
    rounds_to_bfloat16: bool = True  # in one instruction
    longest_library_sum: float = 2**31 - 1  # cuBLAS would sum a longer one in one program

    short_run: int = 0  # a warp reads a run of any length in whole sectors
    longest_network: int = 16  # a thread takes several rows
    small_matrix: int = 4  # cuBLAS has good kernels for stacks of anything larger
    least_streamed_stack: float = 1 << 20  # cuBLAS is slow on short rows
    least_fused_work: int = 1 << 29  # some tens of microseconds
    least_streamed_work: int = 1 << 19  # about a launch's time
    most_fused_bytes: float = math.inf
    product_tile: int = 128  # its sums fill the registers
    enough_tiles: int = 512  # a few for each multiprocessor
    shortest_product_part: int = 256  # a few trips
    least_read_once: int = 1 << 26
    enough_nested_rows: int = 1 << 13  # a tile for most multiprocessors
    parallelism: int = 2048  # some programs for each multiprocessor
    piece: int = 1 << 13  # a few trips of one program
    columns: int = 128  # a program's threads, one for each

    # The hardware
    programs: int = 512  # enough to fill a large GPU
    resident_threads: int = 1 << 18  # that it runs at once
    threads: int = 128  # in the usual program: four warps, one for each scheduler
    vector_bytes: int = 16  # of a thread's widest load
    vector_points: int = 4  # the most that are asked of such a load
    narrowest_side: int = 8  # points: fewer neighbouring floats would not fill a 32-byte sector
    idle_share: int = 16  # one idle lane in this many costs less than dividing indices to avoid it

    # Points for each thread: triton/tiling.py
    per_thread: int = 8  # two vector loads of float32 in flight
    per_thread_bytes: int = 16  # one vector of one-byte elements
    per_thread_crowded: int = 4  # with 8-byte elements or heavy work, or when each access is an instruction and a mask
    per_thread_most_crowded: int = 2  # with 8-byte elements and either heavy work or many loads
    most_per_thread: int = 32  # in a reduction that holds its block in registers
    heavy_cost: int = 150  # of a point: past this its values crowd the registers
    many_loads: int = 5  # likewise
    many_shared_loads: int = 8  # that don't vary: a thread makes them once, so it gains from more points

    # Transposes: triton/tiling.py
    transposed_stride: int = 4  # past this, a warp wastes most of each sector unless the block is a rectangle
    transposed_width: int = 64  # of that rectangle, and half of it if the registers are crowded
    transposed_threads: int = 256  # each with twice the usual points, to hide the exchange

    # Reductions down columns: triton/reductions.py
    column_points: int = 2048  # in a block, and half of it if the block has a column for each thread
    most_columns: int = 256  # in a block: more leave too few programs
    narrow_matrix: int = 16  # columns: a block covers whole rows of such a matrix, which are contiguous
    long_column: int = 256  # a longer one needs many threads along it
    held_column: int = 512  # one no longer stays in registers between sweeps, with a warp's width of others
    short_held_column: int = 128  # one no longer does so with twice that width
    held_threads: int = 64  # in such a program: few, so that they exchange little
    thin_block: int = 16  # columns, where a block must be long: it still reads two whole sectors of each row
    thin_threads: int = 256  # down the longest column that stays in the registers of a thin block
    short_column: int = 64  # one no longer is summed by a single thread, with no exchange
    ragged_share: int = 8  # at most one lane in this many idles in a column's last trip
    few_columns: Shape = Shape(16, 512, 8)  # long blocks make up for few programs, and stay in cache between sweeps
    scan_of_many: Shape = Shape(16, 32, 16)  # a scan is quickest within one warp
    scan_of_few: Shape = Shape(16, 128, 16)  # longer, since there are too few programs to hide each trip
    own_scan_columns: int = 1 << 15  # with more, each thread scans its own: their loads still fill the memory bus
    scan_of_most: Shape = Shape(128, 4, 16)  # with four times as many, it scans a vector of them
    narrow_scan_points: int = 512  # in the one warp that scans a narrow matrix

    # Reductions along rows: triton/reductions.py
    row_points: int = 1024  # in a block of short rows
    row_each_points: int = 256  # in a block whose threads each walk their own rows, with no exchange
    own_row_bytes: int = 48  # the most that such a row may move: more would scatter a warp's loads
    shared_short_rows: Shape = Shape(64, 4, 2)  # likewise over all pairs, where such blocks would be too few
    pair_points: int = 4096  # in a block over all pairs, where short rows share their loads
    pair_rows: int = 4  # that share them in a longer row: more crowd the registers
    fewest_pair_rows: int = 64  # with fewer, sharing would leave too few programs
    pair_length: int = 256  # a longer row takes several trips, and a shorter one stays in registers
    streamed_row: int = 2048  # with one sweep, a longer row is quicker in several trips
    held_row_threads: int = 4096  # times the points for each thread: the longest row that stays in registers
    streamed_trips: int = 8  # that a long row should take, so that loads overlap
    many_streams: int = 4  # accesses in a trip: they overlap each other, so a thread takes fewer points
    tiny_row: int = 64  # a shorter row fits in a warp whatever the block

    # Matrix products: triton/product_tiles.py
    narrowest_tile: int = 16  # tensor cores take no shorter side
    half_tile: Tile = Tile(128, 128, 64, 3, registers=128)  # two fit, so one finishes while the other multiplies
    presplit_tile: Tile = Tile(64, 128, 32, 3)  # likewise, with three parts of each operand
    splitting_tile: Tile = Tile(128, 128, 32, 3)  # a larger tile has more uses for each element that it splits
    plain_tile: Tile = Tile(64, 64, 16, 3)  # without tensor cores
    streaming_tile: Tile = Tile(16, 64, 64, 3)  # for few rows
    nested_tile: Tile = Tile(128, 128, 64, 3)  # around another product, whose block is rows by terms
    nested_half_tile: Tile = Tile(128, 128, 64, 3, warp_rows=32)  # two programs fit, so softmaxes overlap products
    redone_terms: int = 4  # in each trip of a float32 tile that is done again: a trip is unrolled, and slow to compile
    scouting_stages: int = 4  # of the loops that find which blocks a mask rules out: they do little but load
    scouted_terms: int = 2048  # in each trip of such a loop, if it needn't look at each row: few trips, so few waits
    most_reordered_tiles: int = 2048  # under a mask, the longest start first. More would evict each other's operands.
    most_held_sums: int = 128 * 192  # in the tiles of nested products: more would leave the registers
    fewest_tiles: int = 128  # about one for each multiprocessor

    # Time tiling: plan/stencils.py, plan/sweeps.py and kernel/halos.py. Costs are in bytes that memory moves meanwhile.
    least_tiled_bytes: float = 1 << 24  # of an array: a smaller one stays in cache, and has too few tiles
    least_tiling_gain: float = 1.2  # the estimates are no surer than this
    widest_shift: int = 16  # points: a wider halo would be most of a tile
    most_joined: int = 48  # launches: it keeps planning linear
    unrolled_sweeps: int = 8  # trips: enough for two kernels, which take turns with a spare array
    most_sweep_nodes: int = 200  # in a loop's body: a larger one fills a kernel by itself
    halo_blocks: tuple[tuple[int, int], ...] = (256, 4), (512, 4), (1024, 4), (1024, 8), (2048, 8)  # lanes, warps
    halo_warps: int = 1 << 13  # twice as many as a large GPU runs at once
    longest_walk: int = 128  # rows: the halo's share is small by then
    early_rows: int = 1  # that are loaded before they are needed, which hides memory's latency
    most_kept_words: int = 96  # of a thread, between rows: more would leave its registers
    addition_bytes: float = 0.1  # for each word
    exchange_bytes: float = 1  # of a word between warps

    # Timing rival blocks: triton/rivals.py and programs/contests.py. Work is in the same bytes.
    least_contested_work: float = 1 << 25  # of a launch: events can't time a shorter one well
    work_between_rivals: float = 1 << 40  # a third of a second, which is a few times as long as compiling one
    rival_tiles: int = 5  # for time-tiled stencils, in the order of their estimates
    contest_rounds: int = 3  # calls in which each block is timed
    least_rival_gain: float = 1.03  # the times are no surer than this

    # A kernel that reduces one short row costs little more than its launch, so few blocks serve: triton/tiling.py
    lone_rows: tuple[int, ...] = (32, 256, 1024)

    # Eager operations: triton/buckets.py
    has_few_blocks: bool = False  # a compile costs more than tuning a kernel to its sizes would gain
    bucket_points: int = 1024  # the usual block
    bucket_tile: int = 32  # the side of a square block, and the length for short rows and columns
    bucket_short_row: int = 64  # up to here that length wastes the fewest lanes
    bucket_long_row: int = 2048  # past here a row has a block to itself

    # Nests: plan/nesting.py and plan/launches.py
    most_serial_trips: int = 64  # independent ones in a nest of one thread: more repay a launch of their own
    most_work_between_votes: int = 160  # additions: a `while` with fewer takes several trips for each vote
    most_trips_for_each_vote: int = 4  # more would mostly run under empty masks
    trips_between_votes: int = 64  # on whether any lane is left, in a counted loop in which they can fail
    trips_between_polls: int = 1 << 16  # of the error record, which is in the host's memory
    most_lane_programs: int = 1 << 16  # each takes more trips past this, which spreads the long ones well enough
    most_scratch_bytes: int = 1 << 28  # for the buffers of all the lanes that are running

    # Sums and launches: triton/totals.py and runtime/table.py
    plain_sum: int = 32  # trips that one lane may add up with no compensation, and stay as accurate as NumPy
    summed_group: int = 16  # trips of a longer sum that are added up so, as in NumPy, between its compensated steps
    single_unroll: int = 4  # of a loop that takes one point a trip, so that loads overlap
    fewest_replayed: int = 8  # launches: fewer don't repay a CUDA graph
    most_replayed: int = 100_000  # a larger graph takes too long to build, and too much memory
