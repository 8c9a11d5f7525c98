/* A small thread pool.
 *
 * OpenMP's runtime spins against the BLAS's threads and hangs after fork. Here workers spin briefly and then
 * sleep, the caller works too and never waits for a worker that holds no chunk, and a forked child starts afresh.
 * Each thread starts on its own range of chunks, so it meets the same data kernel after kernel, and then steals. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define MOST_THREADS 256
#define SPIN_NANOSECONDS 200000
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define ADD(place, amount) __atomic_add_fetch(&(place), amount, __ATOMIC_SEQ_CST)
#define OWN_LINE __attribute__((aligned(128)))

typedef void fz_tasks(const int64_t *arguments, int64_t begin, int64_t end);

static struct {
    fz_tasks *function;
    const int64_t *arguments;
    int64_t tasks, grain;
    int started, busy;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    OWN_LINE uint64_t job; /* a serial number above the count of threads wanted. A count of 0 ends the workers. */
    int sleepers;
    OWN_LINE int64_t unfinished;
    /* The next chunk above the end. A worker reads the job only once it has claimed a chunk, which keeps it alive. */
    struct { OWN_LINE uint64_t chunks; } ranges[MOST_THREADS];
    pthread_t workers[MOST_THREADS];
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static int thread_limit = 1;
static __thread int is_worker;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void work(int self, int threads) {
    int64_t finished = 0;
    for (int turn = 0; turn < threads; turn++) {
        uint64_t *range = &pool.ranges[(self + turn) % threads].chunks, seen = LOAD(*range);
        while (seen >> 32 < (uint32_t)seen) {
            /* The owner takes from the front and thieves from the back, so each streams through memory of its own. */
            uint64_t rest = turn ? seen - 1 : seen + (1ull << 32);
            if (__atomic_compare_exchange_n(range, &seen, rest, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
                int64_t begin = (int64_t)(turn ? (uint32_t)rest : seen >> 32) * pool.grain, end = begin + pool.grain;
                pool.function(pool.arguments, begin, end < pool.tasks ? end : pool.tasks);
                finished++;
                seen = LOAD(*range);
            }
        }
    }
    if (finished) ADD(pool.unfinished, -finished);
}

static void *worker(void *number) {
    uint64_t job = 0;
    is_worker = 1;
    for (;;) {
        int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
        for (int spins = 1; LOAD(pool.job) == job; spins++) {
            relax();
            if (spins % 64 || nanoseconds() < deadline) continue;
            pthread_mutex_lock(&pool.lock);
            ADD(pool.sleepers, 1);
            while (LOAD(pool.job) == job) pthread_cond_wait(&pool.wake, &pool.lock);
            ADD(pool.sleepers, -1);
            pthread_mutex_unlock(&pool.lock);
        }
        job = LOAD(pool.job);
        if (!(uint16_t)job) return 0;
        work((int)(intptr_t)number, (uint16_t)job);
    }
}

static void start_workers(int wanted) {
    sigset_t all, before; /* signals belong to the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);
    for (intptr_t n = pool.started; n < wanted; pool.started = ++n)
        if (pthread_create(&pool.workers[n], &attributes, worker, (void *)(n + 1))) break;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void forget_workers(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&pool.lock, 0);
    pthread_cond_init(&pool.wake, 0);
}

void fz_set_threads(int count) {
    static int watching_forks;
    if (!watching_forks++) pthread_atfork(0, 0, forget_workers);
    thread_limit = count < 1 ? 1 : count > MOST_THREADS ? MOST_THREADS : count;
}

/* Runs tasks 0 to `tasks` in chunks of about `grain`. If another thread has the pool, the caller runs them alone.
 * While it waits for the others it calls any `idle`, with the time. It returns how many threads had work. */
static int fz_parallel(fz_tasks *function, const int64_t *arguments, int64_t tasks, int64_t grain,
                       void (*idle)(const int64_t *arguments, int64_t now)) {
    int64_t chunks = tasks / grain, most = 64 * (int64_t)thread_limit;
    if (chunks < 2 || thread_limit == 1 || __atomic_exchange_n(&pool.busy, 1, __ATOMIC_ACQUIRE)) {
        function(arguments, 0, tasks);
        return 1;
    }
    if (chunks > most) grain = (tasks + most - 1) / most;
    chunks = (tasks + grain - 1) / grain;
    int threads = chunks < thread_limit ? (int)chunks : thread_limit;
    if (pool.started < threads - 1) start_workers(threads - 1);
    pool.function = function, pool.arguments = arguments, pool.tasks = tasks, pool.grain = grain;
    STORE(pool.unfinished, chunks);
    for (int64_t n = 0; n < threads; n++)
        STORE(pool.ranges[n].chunks, (uint64_t)(chunks * n / threads) << 32 | chunks * (n + 1) / threads);
    STORE(pool.job, ((pool.job >> 16) + 1) << 16 | threads);
    int missing = threads - 1 - (pool.started - LOAD(pool.sleepers));
    if (missing > 0) {
        pthread_mutex_lock(&pool.lock);
        if (2 * missing > pool.started) pthread_cond_broadcast(&pool.wake);
        else while (missing--) pthread_cond_signal(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    work(0, threads);
    for (int64_t spins = 0; LOAD(pool.unfinished); spins++) {
        spins < 4096 ? relax() : (void)sched_yield();
        if (spins >= 4096 && idle) idle(arguments, nanoseconds());
    }
    __atomic_store_n(&pool.busy, 0, __ATOMIC_RELEASE);
    return threads;
}

/* arguments: the kernel, its tasks, its grain, then its own arguments. */
int fz_kernel(const int64_t *arguments) {
    fz_parallel((fz_tasks *)arguments[0], arguments + 3, arguments[1], arguments[2], 0);
    return 0;
}

#define COPY_PIECE (1 << 18)

static void copy_pieces(const int64_t *arguments, int64_t begin, int64_t end) {
    begin *= COPY_PIECE, end = end * COPY_PIECE < arguments[2] ? end * COPY_PIECE : arguments[2];
    memcpy((char *)arguments[0] + begin, (const char *)arguments[1] + begin, end - begin);
}

/* One thread can't copy as fast as a GPU's link carries. */
void fz_copy(int64_t target, int64_t source, int64_t bytes) {
    fz_parallel(copy_pieces, (int64_t[]){target, source, bytes}, (bytes + COPY_PIECE - 1) / COPY_PIECE, 1, 0);
}
