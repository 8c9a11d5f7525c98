"""The CPU's table, measured on x86-64 with AVX2 and AVX-512. Costs are for one element, in additions."""

import math
from dataclasses import dataclass

from fusee.ir.targets.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class Cpu(Target):
    stores_in_order: bool = True
    queues_launches: bool = False
    peels_guards: bool = True
    vectorises_one_axis: bool = True
    scans_in_blocks: bool = False
    splits_over_capacity: bool = False
    pieces_span_stacks: bool = True
    needs_even_stacks: bool = False
    matches_library: bool = True
    splits_float32: bool = False
    calls_numpy: bool = True
    longest_library_sum: float = math.inf

    short_run: int = 512  # eight cache lines, which is too few for the prefetcher to start
    longest_network: int = 32  # a vector register for each
    small_matrix: int = 16  # a BLAS call takes about as long as such a product
    least_streamed_stack: float = 0  # the BLAS takes a call for each
    least_fused_work: int = 1 << 23  # a tenth of a millisecond
    least_streamed_work: int = 1 << 16  # the BLAS would pack it first
    most_fused_bytes: float = 1 << 21  # the BLAS packs each operand once, where each tile would fetch its own
    product_tile: int = 256  # it stays in the second-level cache, with a block of each operand
    enough_tiles: int = 16  # one for each core of a large machine
    shortest_product_part: int = 2048  # some tens of microseconds
    least_read_once: int = 1 << 24
    enough_nested_rows: int = 1024  # a tile for each core of a large machine
    parallelism: int = 64  # a few pieces for each core of a large machine
    piece: int = 1 << 15  # some microseconds, which repays waking a thread
    columns: int = 1024  # their totals stay in the first-level cache

    # The hardware
    line_bytes: int = 64  # of a cache line, and of the widest vector
    lanes: int = 16  # float32s in that vector
    shuffled_stride: int = 4  # the C compiler's own shuffles serve strides up to this
    in_cache: int = 1 << 16  # elements that the second-level cache holds

    # The vector axis: c/tiling.py
    contiguous_cost: int = 1  # of a load that moves by one along the axis
    shuffled_cost: int = 4  # of one with a short stride
    copied_cost: int = 7  # of one from a local copy
    gathered_cost: int = 16  # of any other
    far_cost: int = 4  # more, outside the cache, for each of these strides that it reaches
    far_strides: tuple[int, ...] = 320, 4096  # bytes: past the lines that arrive together, and past a page
    store_factor: int = 2  # a store also reads its line
    loop_cost: int = 20  # of starting a vector loop
    fold_cost: int = 80  # of folding the lanes after a sweep along a reduced axis
    later_fold_cost: int = 280  # of each further total, which mostly waits for the last
    extreme_fold_cost: int = 200  # more if one is a float's extreme, whose every step looks for a NaN
    stall_cost: int = 400  # more for each, if a row fills only part of a vector: the fold waits for its scalar stores
    costly_scan: int = 16  # work at each step of a running total: less hides behind its latency, even if scalar
    idle_discount: int = 3  # idle lanes that cost as much as a busy one: the C compiler may take narrower vectors

    # Tasks: c/tiling.py
    task_points: int = 4096  # a tile has about this many: enough to hide its set-up, and many tiles to share out
    most_task_loops: int = 5  # the C compiler's time grows exponentially with their depth
    chunk_work: int = 400_000  # additions that are worth handing to another thread
    access_cost: int = 6  # of a load or a store, in estimating that work
    copy_cost: int = 2  # of passing through a local copy
    scalar_factor: int = 8  # how much slower a kernel with no vector axis is
    strip: int = 256  # lanes at a time, where values wait in arrays between loops: those stay in the first-level cache
    fewest_columns_a_task: int = 64  # four vectors, so that additions to the totals overlap
    streamed_totals: int = 2048  # in a task that streams through memory: they stay in the first-level cache
    cached_columns: int = 128  # in a task that doesn't: their totals stay near the registers
    fewest_tasks: int = 8  # of a column reduction that is larger than the cache, so that the cores share it
    long_axis: int = 512  # from here on, tiles are whole multiples of `fewest_columns_a_task`
    tile_slack: int = 256  # how far a tile may grow so that the last one fills a vector
    transposed_stride: int = 8  # past this, an operand wastes most of each line unless the task is a rectangle
    transposed_rows: int = 64  # of that rectangle: its lines stay in the first-level cache

    # Local copies: c/copies.py
    most_copies: int = 6  # in a kernel: they share the first-level cache
    smallest_copied_kernel: int = 1024  # points: fewer don't repay the code
    longest_copied_row: int = 64  # elements: a longer row fills vectors by itself
    longest_walked_row: int = 1024  # by an inner loop: a copy for each lane stays in the second-level cache
    shortest_transposed_axis: int = 8  # the side of the smallest block that is transposed in registers
    copied_bytes: int = 12288  # of short rows in a task: they stay in the first-level cache
    transposed_bytes: int = 512  # of all the copies, for each lane: a run this long keeps the prefetcher going
    fewest_transposed_rows: int = 32  # however wide the copies are
    copy_reuses: int = 16  # steps of an axis that doesn't move the copies: enough to hide their cost

    # Loop peeling: c/zones.py
    most_zones: int = 64  # each is a loop nest of its own, to be compiled
    most_zone_expressions: int = 3000  # in all of them

    # Shortcuts: c/shortcuts.py
    strips_between_looks: int = 16  # at whether `any` or `all` is decided

    # Lanes and totals: c/lanes.py and c/vector.py
    totals_bytes: int = 256  # of one total's lanes: four vectors hide an addition's latency, and fit in registers
    fewest_total_lanes: int = 8  # one AVX2 vector
    short_loop: int = 2048  # lanes: in a longer loop, the scalar end doesn't matter
    narrowest_step: int = 4  # lanes, and the inverse share of a vector: a narrower step is slower than a scalar end
    shortest_cut_loop: int = 32  # lanes: in a loop this short the CPU overlaps slow functions by itself
    plain_sum: int = 32  # terms that one lane may add up with no compensation, and stay as accurate as NumPy
    carry_every: int = 16  # terms, in a compensated sum
    kept_points: int = 65536  # a costly value is kept for later sweeps if they cover no more: it stays in cache
    most_kept_bytes: int = 1 << 19  # on a thread's stack

    # Nests: plan/nesting.py and c/nests.py
    fewest_parallel_trips: int = 16  # with fewer, a loop or a kernel inside shares out the work more evenly
    work_between_polls: int = 1 << 22  # additions: some milliseconds at worst, and long enough to hide reading a clock
    largest_cached: int = 16  # elements of a buffer from outside that a nest copies into registers
    most_stack_bytes: int = 1 << 12  # of one of a parallel trip's own buffers: a larger one is on the heap
    most_unrolled_work: int = 1000  # additions in a trip whose inner loops are unrolled: more are slow to compile
    most_speculated: int = 200  # additions by which one arm may outweigh the other, if every lane must take both

    # Time tiling: plan/waves.py
    least_wave_bytes: float = 1 << 22  # that a launch moves: less stays in the cores' second-level caches
    wave_bytes: int = 1 << 20  # of one such cache
    shared_wave_bytes: int = 1 << 22  # of the third-level cache, that a core can count on
    shallow_wave: int = 8  # launches: fewer in a core's own cache gain less than many in the shared one
    wave_round_bytes: int = 1 << 17  # of each array, by which a wave advances: enough to hide working out how far
    deepest_wave: int = 16  # launches: by then memory's share of the time is small

    # Trips that take an inner loop together: c/lockstep.py
    lockstep_lanes: int = 16  # a few vectors, whose steps overlap
    fewest_busy_lanes: int = 4  # fewer are as quick one by one
    fewest_lockstep_trips: int = 8  # of the inner loop: fewer don't repay moving each trip's values into lanes
    fewest_lockstep_tasks: int = 4  # strips of a parallel loop: with fewer, threads gain more than lanes

    # Prefetching: c/prefetch.py
    streamed_bytes: int = 1 << 21  # more than the second-level cache holds
    ahead_bytes: int = 2048  # what memory delivers within its latency
    shortest_fetch: int = 128  # bytes: lines arrive in pairs
    cached_row: int = 1 << 14  # elements: this row, the next and the results fit in the cache together

    # Tiles of products: c/product_tiles.py
    panel_bytes: int = 256  # of the lanes that are multiplied at a time: four of the widest vectors
    panel_rows: int = 6  # that are multiplied by them: their sums fill the registers
    most_panel_rows: int = 8  # beside a narrower panel: each needs a register for its address
    idle_rows_share: int = 10  # one idle row in this many costs about as much as packing them
    far_bytes: int = 512  # between an operand's terms: further apart, they crowd the cache unless they are packed
    tile_lane_bytes: int = 1024  # with the next two, a tile and its operands stay in the second-level cache
    tile_rows: int = 264  # enough to repay packing the lanes' operand
    block_terms: int = 192  # a panel of this many stays in the first-level cache
    nested_terms: int = 128  # with a nested product's panel too
    streamed_terms: int = 8  # rows of a matrix that is read once: each is a stream, and the next as many are prefetched
    walked_terms: int = 1024  # of a matrix that is read once along its rows: long runs keep the prefetcher going
    fewest_product_tasks: int = 8  # so that the cores share a product
