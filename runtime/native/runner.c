/* Runs a plan from its table; `table.py` writes the table and describes each instruction. */

enum { STOP, CALL, HOST, DEREFERENCE, CLEAR, JUMP, JUMP_UNLESS, LOOP, NEXT };
enum { ZERO_SLOT, RESUME_SLOT, TICK_SLOT, ERRORS_SLOT, RECORDER_SLOT };
enum { FINISHED = 0, PAUSED = -1 }; /* a host step's number counts up from 1; a failed call's status down from -2 */

#define PAUSE_NANOSECONDS 50000000

int64_t fz_run(const int64_t *table, int64_t *slots) {
    const int64_t *at = table + slots[RESUME_SLOT];
    int64_t began = 0, checked = 0, every = 1, trips = 0;
    for (;;) {
        switch (at[0]) {
        case CALL: {
            int64_t count = at[2], arguments[count];
            for (int64_t n = 0; n < count; n++) arguments[n] = (uint64_t)slots[at[3 + 2 * n]] + (uint64_t)at[4 + 2 * n];
            int status = ((int (*)(const int64_t *))at[1])(arguments);
            if (status) return -1 - status;
            at += 3 + 2 * count;
            break;
        }
        case HOST:
            slots[RESUME_SLOT] = at + 2 - table;
            return at[1];
        case DEREFERENCE:
            slots[at[1]] = *(const int64_t *)(slots[at[1]] + at[2]);
            at += 3;
            break;
        case CLEAR:
            slots[at[1]] = 0;
            at += 2;
            break;
        case JUMP:
            at = table + at[1];
            break;
        case JUMP_UNLESS:
            at = *(const uint8_t *)(slots[at[2]] + at[3]) ? at + 4 : table + at[1];
            break;
        case LOOP:
            /* A graph must have every trip, whatever befalls the call that it is built in. */
            if (slots[ERRORS_SLOT] && !slots[RECORDER_SLOT] && *(const volatile int64_t *)slots[ERRORS_SLOT]) return FINISHED;
            at = slots[at[2]] < at[3] ? at + 4 : table + at[1];
            break;
        case NEXT:
            slots[at[2]]++, slots[TICK_SLOT]++;
            at = table + at[1];
            /* Python gets a turn now and then, to see Ctrl-C. The quicker the trips, the rarer the clock is read. */
            if (++trips >= every) {
                int64_t now = nanoseconds();
                if (!began) began = now;
                every = now - checked < 100000 ? 2 * every : 1, checked = now, trips = 0;
                if (now - began > PAUSE_NANOSECONDS) {
                    slots[RESUME_SLOT] = at - table;
                    return PAUSED;
                }
            }
            break;
        default:
            return FINISHED;
        }
    }
}

typedef struct { /* CUDA_KERNEL_NODE_PARAMS, version 1 */
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void *parameters, *extra;
} kernel_node;

typedef struct { /* builds a graph in which each kernel follows the last */
    int (*add_node)(void **, void *, void *const *, size_t, const kernel_node *);
    void *graph, *last;
} recorder;

/* arguments: cuLaunchKernel, the function, programs, threads, shared bytes, stream, a recorder or zero, a count, and then
 * that many values. With a recorder, the kernel is added to its graph and doesn't run. */
int fz_launch(const int64_t *arguments) {
    typedef int launch(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void *, void *);
    const int64_t *parameters[arguments[7]];
    for (int64_t n = 0; n < arguments[7]; n++) parameters[n] = arguments + 8 + n;
    kernel_node k = {(void *)arguments[1], {arguments[2], 1, 1}, {arguments[3], 1, 1}, arguments[4], parameters};
    recorder *recording = (recorder *)arguments[6];
    if (recording) {
        void *before = recording->last;
        return recording->add_node(&recording->last, recording->graph, before ? &before : 0, before != 0, &k);
    }
    return ((launch *)arguments[0])(k.function, k.grid[0], 1, 1, k.block[0], 1, 1, k.shared_bytes, (void *)arguments[5],
                                    parameters, 0);
}
