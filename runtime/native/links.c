/* What a nest calls: kernels, its own parallel loops, and the poll for Ctrl-C. */

#include "fusee_nest.h"

#define POLL_NANOSECONDS 100000000
#define CHUNK_NANOSECONDS 10000 /* of a loop's trips, that are worth handing to another thread */

/* link: the kernel. given: its tasks, its grain, then its own arguments. */
int fz_linked_kernel(fz_link *link, const int64_t *given) {
    fz_parallel((fz_tasks *)link[1], given + 2, given[0], given[1], 0);
    return 0;
}

static int poll_at(const fz_link *link, int64_t now) {
    static __thread int64_t due;
    if (is_worker || !link[1] || now < due) return 0;
    due = now + POLL_NANOSECONDS;
    return ((int (*)(void))link[1])() ? FZ_RAISED : 0;
}

/* link: a function that is true if a signal's handler has raised, or zero. */
int fz_linked_poll(fz_link *link, const int64_t *given) {
    return poll_at(link, nanoseconds());
}

/* A task's arguments start with its fz_trips and the nest's links, of which the first is the poll. */
static void poll_for_task(const int64_t *arguments, int64_t now) {
    fz_stop((fz_trips *)arguments[0], poll_at(*(fz_link **)arguments[1], now));
}

/* link: how many picoseconds a trip took last time, or zero. given: a task, the trips, then the task's arguments.
 * Only running a trip tells what it costs, since it may have loops of its own. */
int fz_linked_loop(fz_link *link, const int64_t *given) {
    int64_t trips = given[1], each = __atomic_load_n(link + 1, __ATOMIC_RELAXED), began = nanoseconds();
    int threads = fz_parallel((fz_tasks *)given[0], given + 2, trips, each ? 1 + CHUNK_NANOSECONDS * 1000 / each : 1, poll_for_task);
    int64_t now = nanoseconds();
    __atomic_store_n(link + 1, 1 + (now - began) * 1000 * threads / trips, __ATOMIC_RELAXED);
    poll_for_task(given + 2, now);
    return 0;
}
