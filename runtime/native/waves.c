/* Time tiling. Launches are held back, and then each thread takes a chunk of the arrays through all of them.
 *
 * In a chunk, every launch advances a little in each round, as far as it can without touching what an earlier launch
 * has yet to write, or writing what one has yet to read. All that lies outside the chunk counts as not yet done, so
 * chunks need no locks. That leaves slabs at their borders, which then run launch by launch. */

#include <stdlib.h>

#define WHOLE (1 << 20) /* the progress at the end of the arrays */
#define MOST_HELD 64
#define MOST_CHUNKS MOST_THREADS
#define COPIED_BYTES 64 /* an operand this small is copied, so that the next trip may change it */

typedef struct { /* see `footprints.py`. A rim is what the slabs outside the core touch. */
    int64_t argument, base, bytes, is_written, is_rim, steps[2], low, high;
} footprint;

typedef struct { /* `fz_kernel`'s arguments follow the footprints */
    int64_t depth, lag, round_bytes;
    int64_t bytes; /* of its largest array */
    int64_t place; /* the progress at which all of it is due, or -1 if its slabs are spread over the arrays */
    int64_t slabs, slabs_across, tasks_a_slab, core_begin, core_end, count;
    footprint prints[];
} launch;

typedef struct { int64_t begin, end; } range;

typedef struct {
    int64_t count, spread, bytes, chunks;
    launch *held[MOST_HELD];
    range done[MOST_CHUNKS][MOST_HELD]; /* slabs */
} wave;

static int64_t *kernel_of(const launch *l) { return (int64_t *)(l->prints + l->count); }

static void run_tasks(const launch *l, int64_t begin, int64_t end) {
    if (begin < end) ((fz_tasks *)kernel_of(l)[0])(kernel_of(l) + 3, begin, end);
}

static range touched(const launch *l, const footprint *f, int64_t first, int64_t last) {
    int64_t across = l->slabs_across;
    return (range){f->base + first / across * f->steps[0] + first % across * f->steps[1] + f->low,
                   f->base + last / across * f->steps[0] + last % across * f->steps[1] + f->high};
}

static int may_clash(const footprint *a, const footprint *b) {
    return (a->is_written || b->is_written) && a->base < b->base + b->bytes && b->base < a->base + a->bytes;
}

static int64_t lowered(int64_t ceiling, range pending, int64_t from) {
    return pending.end > from && pending.begin < pending.end && pending.begin < ceiling ? pending.begin : ceiling;
}

/* The first address from `from` on at which `own` would meet what the launches before number `n` haven't done. */
static int64_t ceiling_of(const wave *w, const range *done, int n, const footprint *own, int64_t from, int looks_ahead) {
    int64_t ceiling = INT64_MAX;
    for (int earlier = 0; earlier < n; earlier++) {
        const launch *l = w->held[earlier];
        for (const footprint *f = l->prints; f < l->prints + l->count; f++) {
            if (!may_clash(f, own)) continue;
            if (f->is_rim) {
                ceiling = lowered(ceiling, (range){f->base + f->low, f->base + f->high}, from);
                continue;
            }
            if (l->core_begin < done[earlier].begin) ceiling = lowered(ceiling, touched(l, f, l->core_begin, done[earlier].begin - 1), from);
            if (looks_ahead && done[earlier].end < l->core_end) ceiling = lowered(ceiling, touched(l, f, done[earlier].end, l->core_end - 1), from);
        }
    }
    return ceiling;
}

/* How far launch `n` can go from slab `begin`, up to `end`. */
static int64_t reach(const wave *w, const range *done, int n, int64_t begin, int64_t end, int looks_ahead) {
    const launch *l = w->held[n];
    for (const footprint *f = l->prints; f < l->prints + l->count && begin < end; f++) {
        if (f->is_rim) continue;
        int64_t ceiling = ceiling_of(w, done, n, f, touched(l, f, begin, begin).begin, looks_ahead), free = begin;
        while (free < end) {
            int64_t middle = (free + end) / 2;
            if (touched(l, f, middle, middle).end <= ceiling) free = middle + 1;
            else end = middle;
        }
    }
    return end;
}

static int64_t due(const launch *l, int64_t progress) {
    int64_t slab = l->place < 0 ? (int64_t)((double)l->slabs * progress / WHOLE) : progress > l->place ? l->slabs : 0;
    slab = slab > l->core_end ? l->core_end : slab;
    return slab < l->core_begin ? l->core_begin : slab;
}

static void run_chunks(const int64_t *arguments, int64_t first_chunk, int64_t end_chunk) {
    wave *w = (wave *)arguments[0];
    int64_t round = 1 + (double)WHOLE * w->held[0]->round_bytes / w->bytes;
    for (int64_t chunk = first_chunk; chunk < end_chunk; chunk++) {
        int64_t start = WHOLE * chunk / w->chunks, stop = WHOLE * (chunk + 1) / w->chunks;
        range *done = w->done[chunk];
        for (int n = 0; n < w->count; n++) {
            int64_t first = due(w->held[n], start), last = due(w->held[n], stop), slab = first;
            while (slab < last && reach(w, done, n, slab, slab + 1, 0) == slab) slab += 1 + (slab - first) / 32;
            done[n].begin = done[n].end = slab < last ? slab : last;
        }
        for (int64_t progress = start; progress < stop;) {
            progress = progress + round < stop ? progress + round : stop;
            for (int n = 0; n < w->count; n++) {
                const launch *l = w->held[n];
                int64_t begin = done[n].end, end = reach(w, done, n, begin, due(l, progress), 1);
                if (begin >= end) continue;
                run_tasks(l, begin * l->tasks_a_slab, end * l->tasks_a_slab);
                done[n].end = end;
            }
        }
    }
}

/* arguments: the wave, and a launch's number. The tasks are counted without those that are done. */
static void run_rest(const int64_t *arguments, int64_t begin, int64_t end) {
    const wave *w = (const wave *)arguments[0];
    const launch *l = w->held[arguments[1]];
    for (int64_t chunk = 0; chunk < w->chunks && begin < end; chunk++) {
        range done = w->done[chunk][arguments[1]];
        int64_t gap = done.begin * l->tasks_a_slab, skipped = (done.end - done.begin) * l->tasks_a_slab;
        run_tasks(l, begin, end < gap ? end : gap);
        begin = (begin < gap ? gap : begin) + skipped, end += skipped;
    }
    run_tasks(l, begin, end);
}

static void empty(wave *w) {
    while (w->count) free(w->held[--w->count]);
    w->spread = w->bytes = 0;
}

static void discard(wave *w) {
    if (w) empty(w);
    free(w);
}

static void release(wave *w) {
    if (!w || !w->count) return;
    /* Several chunks for each thread even out their work, if they are long beside their borders. */
    int64_t border = w->spread * w->held[0]->lag + w->held[0]->round_bytes, each = w->bytes / (32 * border * thread_limit);
    w->chunks = thread_limit * (each < 1 ? 1 : each > 8 ? 8 : each);
    w->chunks = w->chunks > MOST_CHUNKS ? MOST_CHUNKS : w->chunks;
    if (w->bytes < 3 * border * thread_limit) w->chunks = 0; /* most of each would be border */
    else fz_parallel(run_chunks, (int64_t[]){(int64_t)w}, w->chunks, 1, 0);
    for (int n = 0; n < w->count; n++) {
        int64_t *kernel = kernel_of(w->held[n]), tasks = kernel[1];
        for (int64_t chunk = 0; chunk < w->chunks; chunk++)
            tasks -= (w->done[chunk][n].end - w->done[chunk][n].begin) * w->held[n]->tasks_a_slab;
        if (tasks) fz_parallel(run_rest, (int64_t[]){(int64_t)w, n}, tasks, kernel[2], 0);
    }
    empty(w);
}

static int must_wait(const wave *w, const footprint *own) {
    for (int n = 0; n < w->count; n++)
        for (int64_t k = 0; k < w->held[n]->count; k++)
            if (may_clash(&w->held[n]->prints[k], own)) return 1;
    return 0;
}

static int hold(wave **held, const int64_t *words, int64_t count) {
    const launch *given = (const launch *)words;
    if (!*held && (*held = malloc(sizeof(wave)))) (*held)->count = (*held)->spread = (*held)->bytes = 0;
    wave *w = *held;
    int is_large = given->place < 0 && kernel_of(given)[1] >= 2 * kernel_of(given)[2];
    if (w && (w->count == MOST_HELD || (is_large && w->spread == given->depth))) release(w);
    int waits = is_large;
    for (int64_t k = 0; w && k < given->count; k++) waits |= must_wait(w, &given->prints[k]);
    launch *l = w && waits ? malloc(count * sizeof *words + given->count * COPIED_BYTES) : 0;
    if (!l) {
        if (waits) release(w);
        return fz_kernel(kernel_of(given));
    }
    char *copies = (char *)memcpy(l, words, count * sizeof *words) + count * sizeof *words;
    for (footprint *f = l->prints; f < l->prints + l->count; f++) {
        int is_copied = f->bytes <= COPIED_BYTES && !must_wait(w, f);
        for (int64_t k = 0; k < l->count; k++) is_copied &= !(l->prints[k].is_written && given->prints[k].base == f->base);
        if (is_copied) kernel_of(l)[3 + f->argument] = f->base = (int64_t)memcpy(copies + (f - l->prints) * COPIED_BYTES, (void *)f->base, f->bytes);
    }
    w->held[w->count++] = l;
    w->spread += is_large;
    w->bytes = l->bytes > w->bytes ? l->bytes : w->bytes;
    return 0;
}
