"""What the planner knows about a target. The numbers with a value here suit both targets.

All are constants rather than measurements of the machine, so that a result's bits don't depend on the thread count.
Costs are for one element, in additions.
"""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False, kw_only=True)
class Target:
    # Capabilities
    stores_in_order: bool  # a scatter's stores can be made one by one, so the last wins and none needs to be atomic
    queues_launches: bool  # the host runs ahead, so a loop can't stop as soon as a check fails
    peels_guards: bool  # its backend cuts a loop where a guard changes, which removes the guard
    vectorises_one_axis: bool  # lanes lie along a single axis, so a tiny last axis would leave most of them idle
    scans_in_blocks: bool  # one worker is too slow for a long running total, so it is done as many short ones
    splits_over_capacity: bool  # a long reduction of run-time length is split as if it filled its capacity
    pieces_span_stacks: bool  # one worker reduces the columns of several matrices, even if they aren't narrow
    needs_even_stacks: bool  # its matrix library takes a stack in one call only if the matrices are evenly spaced
    matches_library: bool  # its own products are as quick as its library's, so any fusion is a gain
    splits_float32: bool  # six products of bfloat16 parts, on tensor cores, are quicker than one of float32
    calls_numpy: bool  # its generated code can call NumPy's C functions, and Python
    longest_library_sum: float  # the inner length past which its matrix library stops working in parallel

    # Rewriting ops: plan/expand.py
    widest_concatenate: int = 8  # parts: choosing between more inside a kernel costs more than a copy of each
    deepest_stack: int = 32  # parts that are only combined, which one kernel does in a plain chain
    longest_network: int  # values in a row that a lane sorts by itself: more would leave the registers
    scan_block: int = 4096  # elements: one GPU program scans this many in a few trips
    scan_columns: int = 16  # that it takes side by side, so a block of them is as much shorter
    fewest_scan_blocks: int = 8  # fewer don't repay the two extra kernels
    enough_scan_rows: int = 256  # this many rows keep the machine busy with no blocks
    short_run: int  # bytes: memory is slow to give scattered runs of no more
    many_runs: int = 32  # for each result: fewer short runs are served well by the prefetcher
    index_reuses: int = 8  # rows that one index picks from: fewer don't repay a kernel that narrows it
    cached_elements: int = 1 << 18  # the cache holds an array this small, so its order doesn't matter

    # Matrix products: plan/products.py
    small_matrix: int  # the longest side of matrices whose stacks are faster to multiply without the library
    short_vector: int = 8  # likewise for a matrix by a vector, which gives the library less to do for each call
    many_results: int = 1 << 14  # elements: a smaller product is quick whichever way it is done
    product_lanes: int = 8  # an inner length that isn't a multiple of this vectorises badly
    few_calls: int = 8  # to the library: more cost more than compiling a kernel for the stack
    full_call: int = 1 << 22  # elements of a result: one call this large fills the machine by itself
    least_streamed_stack: (
        float  # elements of a stack of matrices by vectors that a kernel reads faster than the library
    )
    least_tiled_work: float = 1 << 18  # multiplications: a smaller product is quick, whatever must be stored for it
    least_fused_work: int  # multiplications that repay compiling a kernel where the library would do
    few_rows: int = 16  # a product with no more, or as few columns, only streams its other operand
    least_streamed_work: int  # elements of that operand that repay compiling a kernel
    most_fused_bytes: float  # of the smaller operand, in a product of several tiles: the library is best past this
    product_tile: int  # the side of the usual tile
    smallest_tile: int = 64  # and of the smallest that is efficient
    enough_tiles: int  # of those, to keep the machine busy
    shortest_product_part: int  # terms: fewer don't repay storing a partial sum

    # One matrix twice: plan/shared_matrices.py
    smallest_gram: int = 256  # rows: each strip must fill a tile
    least_gram_work: int = 1 << 27  # multiplications: a smaller product gains too little from its symmetry
    fewest_rows_read_once: int = 512  # their groups must keep the machine busy
    gram_strips: int = 4  # they do five eighths of the work: more would each be a kernel
    least_read_once: int  # bytes: the cache holds a smaller matrix for its second pass
    rows_read_together: int = 8  # their shares are stored, which moves a quarter as much again
    shortest_row_read_once: int = 64  # elements: a shorter one leaves lanes idle
    longest_row_read_once: int = 1 << 14  # a group of longer ones doesn't stay in cache

    # Operands in parts: plan/operands.py
    least_presplit_work: int = 1 << 32  # multiplications that repay a kernel that splits an operand
    fewest_presplit_uses: int = 512  # of each element: fewer don't repay storing its parts

    # Products that are never stored: plan/nested_products.py
    widest_nested_side: int = 128  # of their sums, and of a matrix that they multiply: a tile holds it whole
    least_nested_size: int = 1 << 16  # elements: a smaller product stays in cache
    most_nested_totals: int = 5  # of one: a softmax and its gradient have this many, and more would repay storing it
    most_nested_nodes: int = 100  # computed from one: each consumer repeats them
    enough_nested_rows: int  # to keep the machine busy, however long each is

    # Storing or recomputing: plan/materialise.py and plan/recomputing.py
    load_cost: int = 8  # from a large array, at memory's speed
    store_cost: int = 20  # a store and the load that reads it back
    costly: int = 12  # too much to repeat along a broadcast axis
    hot: int = 1 << 26  # evaluations, for which even a division repays a kernel of its own
    hot_reuses: int = 4096  # of each element, likewise: only all pairs of two large arrays have so many
    most_uses: int = 16  # places that recompute a value: more would bloat their kernels, however cheap it is
    trivial: int = 2  # a cost so low that even those are better than a store
    kernel_nodes: int = 320  # past this, a kernel takes in only small expressions, to bound its compile time
    small_expression: int = 12  # nodes
    cost_per_node: int = 4  # a costly function counts as several nodes, since it takes as long to compile
    short_sum: int = 16  # terms: worth unrolling if they are made from small arrays, as in a sum over all pairs
    pairs_growth: int = 4  # a value this many times the size of its operands counts as made from small arrays
    long_scatter: int = 1 << 14  # elements: enough to repay a vectorised kernel for the scatter's values
    longest_select: int = 8  # updates of a fresh array that become choices inside one kernel
    widest_base: int = 2  # times a library's operand: storing the array under the view may waste this much

    # Fusion: plan/fusion.py and plan/merging.py
    most_expressions: int = 448  # in a kernel: the compilers' time grows faster than its size
    most_buffers: int = 32  # in a kernel: more pointers don't fit in registers
    most_edges: int = 4  # of guards, in kernels that only share a launch: each multiplies their code
    few_trips: int = 64  # of a Python loop over single elements: more share one kernel, which compiles once
    look_back: int = 4  # steps searched for a sibling: it keeps planning linear
    waiting_checks: int = 8  # that wait for a kernel to join: it keeps planning linear
    check_placements: int = 256  # sets of axes tried for one check: a kernel of high rank has too many

    # Loops: kernel/loops.py
    tiny_axis: int = 4  # an axis this short, such as a 3-vector's, may be unrolled
    most_unrolled: int = 2000  # expressions after unrolling, to bound the compile time
    most_unrolled_stores: int = 64  # likewise: the compilers compare each with every other
    shared_cost: int = 6  # work that the steps of a tiny axis have in common: more is worth unrolling for
    most_cuts: int = 8  # axes cut to remove a division: each cut rebuilds the kernel

    # Splitting long reductions: plan/splitting.py
    parallelism: int  # independent pieces of work that keep the machine busy
    piece: int  # the fewest elements worth making a piece of
    columns: int  # how many neighbouring columns one piece reduces together
    fewest_columns: int = 32  # that a backend ever gives to one piece
    starved_by: int = 16  # a kernel this many times short of pieces, and as much too long, is kept fit for splitting
    fewest_parts: int = 4  # fewer don't repay the second kernel
    shortest_part: int = 32  # steps: a shorter part is mostly its start and its end

    # Memory and launches: plan/stores.py and plan/launches.py
    large_temporary: int = 1 << 18  # bytes: below this, sharing memory saves too little to be worth another kernel
    specialised_sizes: int = 3  # up to this many sizes of one kernel each get their own code, tuned to them

    # Loops and branches: plan/regions.py, plan/nesting.py and plan/small_matrices.py
    most_speculated_arm: int = 16  # the cost of a branch's two arms: doing both is as quick as guessing wrong
    largest_copied_carry: int = 64  # elements: a larger one is swapped, where a trip can't update it in place
    largest_inline_kernel: int = 64  # points: a nest runs these itself, since calling them would cost as much
    largest_local: int = 256  # elements of a temporary that a nest keeps on its stack or in registers
    largest_inline_product: int = 1024  # multiplications: starting the library takes about as long
    largest_quick_call: int = 1 << 14  # elements: a library call on no more is as quick as a return to Python
    small_triangle: int = 32  # rows: up to here a general solve is as quick, and takes stacks
    largest_inline_matrix: int = 8  # rows to solve or factor: the code grows with their square

    def weight(self, cost: int) -> int:
        """How many plain nodes or expressions take as long to compile as one of this cost."""
        return 1 + cost // self.cost_per_node
