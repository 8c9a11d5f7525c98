/* Runs a plan from its table, which `table.py` writes. `slots.py` defines the instructions, slots and statuses. */

#include <stdlib.h>

#define PAUSE_NANOSECONDS 50000000
#define MOST_UNASKED 32 /* trips of a GPU's loop between two looks at its condition */

int64_t fz_run(const int64_t *table, int64_t *slots) {
    const int64_t *at = table + slots[RESUME_SLOT];
    int64_t began = 0, checked = 0, every = 1, trips = 0;
    for (;;) {
        switch (at[0]) {
        case CALL:
        case HOLD: {
            int64_t count = at[2], arguments[count];
            for (int64_t n = 0; n < count; n++) arguments[n] = (uint64_t)slots[at[3 + 2 * n]] + (uint64_t)at[4 + 2 * n];
            int status = at[0] == HOLD ? hold((wave **)&slots[WAVE_SLOT], arguments, count) : ((int (*)(const int64_t *))at[1])(arguments);
            if (status) return PAUSED - status;
            at += 3 + 2 * count;
            break;
        }
        case RELEASE:
            release((wave *)slots[WAVE_SLOT]);
            at += 1;
            break;
        case PYTHON:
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
        case READ:
            slots[at[1]] = *(const int64_t *)(slots[at[2]] + at[3]);
            at += 4;
            break;
        case SUM:
            slots[at[1]] = slots[at[2]] + slots[at[3]];
            at += 4;
            break;
        case PICK: {
            const int64_t *operand = at + 4 + 2 * (slots[at[2]] % at[3]);
            slots[at[1]] = slots[operand[0]] + operand[1];
            at += 4 + 2 * at[3];
            break;
        }
        case JUMP_UNLESS_DUE: { /* at most a quarter of the trips are queued in vain */
            int64_t trip = slots[at[2]], period = 1;
            while (period < MOST_UNASKED && 8 * period <= trip) period *= 2;
            at = trip % period ? table + at[1] : at + 3;
            break;
        }
        case JUMP:
            at = table + at[1];
            break;
        case JUMP_UNLESS:
            at = *(const uint8_t *)(slots[at[2]] + at[3]) ? at + 4 : table + at[1];
            break;
        case LOOP:
            /* A graph must have every trip, whatever befalls the call that it is built in. */
            if (slots[ERRORS_SLOT] && !slots[RECORDER_SLOT] && *(const volatile int64_t *)slots[ERRORS_SLOT]) return FINISHED;
            at = slots[at[2]] < slots[at[3]] + at[4] ? at + 5 : table + at[1];
            break;
        case NEXT:
            slots[at[2]]++, slots[TRIPS_SLOT]++;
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

typedef struct { /* a NumPy array from the last word of Python's header on, by NumPy's stable ABI */
    int64_t type, data;
    int ndim;
    const int64_t *shape, *strides;
    int64_t base, dtype;
    int flags;
} ndarray;

#define IS_ALIGNED 0x100

typedef struct { /* what `CpuExecutable` knows about every call */
    const int64_t *table;
    int64_t head, words, record; /* the numbers of slots before the caller's, of the caller's, and in the error record */
    int64_t ndarray, type_offset, count; /* then for that many arrays: their word, dtype, ndim, shape and strides */
    int64_t expected[];
} call_shape;

static int are_as_expected(const call_shape *shape, const int64_t *words) {
    const int64_t *at = shape->expected;
    for (int64_t n = 0; n < shape->count; n++, at += 3 + 2 * at[2]) {
        const ndarray *x = (const ndarray *)(words[at[0]] + shape->type_offset);
        if (x->type != shape->ndarray || x->dtype != at[1] || x->ndim != at[2] || !(x->flags & IS_ALIGNED)) return 0;
        for (int axis = 0; axis < x->ndim; axis++)
            if (x->shape[axis] != at[3 + axis] || x->strides[axis] != at[3 + x->ndim + axis]) return 0;
    }
    return 1;
}

void fz_end(int64_t *slots) {
    discard((wave *)slots[WAVE_SLOT]);
    free(slots);
}

/* Makes a call's slots and runs it. It gives 0 if that is all, -1 if there is no memory, and -2 if an array isn't as
 * expected. If Python has a step to run or a failure to raise, it gives the slots, to be freed with `fz_end`. */
int64_t fz_start(const call_shape *shape, const int64_t *words) {
    if (!are_as_expected(shape, words)) return -2;
    int64_t *slots = calloc(shape->head + shape->words + shape->record, sizeof(int64_t));
    if (!slots) return -1;
    int64_t *errors = slots + shape->head + shape->words;
    memcpy(slots + shape->head, words, shape->words * sizeof(int64_t));
    slots[ERRORS_SLOT] = (int64_t)errors;
    slots[STATUS_SLOT] = fz_run(shape->table, slots);
    if (slots[STATUS_SLOT] || errors[0]) return (int64_t)slots;
    fz_end(slots);
    return 0;
}

typedef struct { /* CUDA_KERNEL_NODE_PARAMS, version 1 */
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void *parameters, *extra;
} kernel_node;

typedef struct { /* CUlaunchAttribute */
    int id, padding, value[16];
} launch_attribute;

typedef struct { /* CUlaunchConfig */
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    const launch_attribute *attributes;
    unsigned attribute_count;
} launch_config;

/* Programmatic stream serialisation: a kernel is set up while the one before it ends. The kernel must wait. */
static const launch_attribute STARTS_EARLY = {6, 0, {1}};

typedef struct { /* builds a graph in which each kernel follows the last */
    int (*add_node)(void **, void *, void *const *, size_t, const kernel_node *);
    void *graph, *last;
} recorder;

/* arguments: cuLaunchKernelEx, the function, programs, threads, shared bytes, whether it starts early, stream, a recorder
 * or zero, a count, and then that many values. With a recorder, the kernel is added to its graph and doesn't run. */
int fz_launch(const int64_t *arguments) {
    typedef int launch(const launch_config *, void *, void *, void *);
    const int64_t *parameters[arguments[8]];
    for (int64_t n = 0; n < arguments[8]; n++) parameters[n] = arguments + 9 + n;
    kernel_node k = {(void *)arguments[1], {arguments[2], 1, 1}, {arguments[3], 1, 1}, arguments[4], parameters};
    recorder *recording = (recorder *)arguments[7];
    if (recording) {
        void *before = recording->last;
        return recording->add_node(&recording->last, recording->graph, before ? &before : 0, before != 0, &k);
    }
    launch_config config = {
        {k.grid[0], 1, 1}, {k.block[0], 1, 1}, k.shared_bytes, (void *)arguments[6], &STARTS_EARLY, arguments[5]};
    return ((launch *)arguments[0])(&config, k.function, parameters, 0);
}
