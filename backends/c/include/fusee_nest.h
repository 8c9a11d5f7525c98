/* What a nest and the runtime have in common. */
#ifndef FUSEE_NEST_H
#define FUSEE_NEST_H

#include <stdint.h>

/* How a nest calls out. The first word is a function, and the others are its own. `given` is what only the nest knows. */
typedef int64_t fz_link;
typedef int fz_linked(fz_link *link, const int64_t *given);
#define FZ_CALL(link, ...) ((fz_linked *)(link)[0])(link, (const int64_t[]){__VA_ARGS__})

enum { FZ_RAISED = 20001, FZ_NO_MEMORY };

/* What the threads that run a loop's trips share. */
typedef struct {
    int64_t *errors;  /* where the earliest failure goes */
    int64_t count;
    int64_t earliest; /* the trip that it came from */
    int status, lock;
} fz_trips;

#define FZ_TRIPS(errors, count) {errors, count, INT64_MAX, 0, 0}
#define FZ_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

__attribute__((unused)) static int fz_stop(fz_trips *trips, int status) {
    if (status) __atomic_store_n(&trips->status, status, __ATOMIC_RELAXED);
    return status;
}

/* Whether a trip isn't wanted any more: Python would not have reached it. */
__attribute__((unused)) static int fz_is_moot(fz_trips *trips, int64_t trip) {
    return __atomic_load_n(&trips->status, __ATOMIC_RELAXED) || __atomic_load_n(&trips->earliest, __ATOMIC_RELAXED) < trip;
}

/* The same, after giving Python a chance to see Ctrl-C. */
__attribute__((noinline, cold, unused)) static int fz_polls_moot(fz_link *poll, fz_trips *trips, int64_t trip) {
    fz_stop(trips, FZ_CALL(poll, 0));
    return fz_is_moot(trips, trip);
}

/* Hands in a thread's own error record, which replaces that of any later trip. */
__attribute__((noinline, cold, unused)) static void fz_hand_in(fz_trips *trips, int64_t trip, const int64_t *errors, int64_t words) {
    while (__atomic_exchange_n(&trips->lock, 1, __ATOMIC_ACQUIRE)) {
    }
    if (trip < __atomic_load_n(&trips->earliest, __ATOMIC_RELAXED)) {
        __atomic_store_n(&trips->earliest, trip, __ATOMIC_RELAXED);
        for (int64_t word = 0; word < words; word++) trips->errors[word] = errors[word];
    }
    __atomic_store_n(&trips->lock, 0, __ATOMIC_RELEASE);
}

/* As `fz_fail`, for a record that only this thread writes. It makes no call, which would cost the loop its registers. */
#define FZ_FAIL_HERE(site, report)                                                                 \
    do {                                                                                           \
        failed = errors[0] = 1;                                                                    \
        if (!errors[1 + site] || (report) < errors[1 + site]) errors[1 + site] = (report);         \
    } while (0)

/* place = mask ? value : place, for a mask of all ones or none. As a choice, it would become a slow masked store. */
#define FZ_BLEND(bits, place, value, mask)                                  \
    do {                                                                    \
        union { __typeof__(place) v; bits u; } new_ = {value}, old = {place}; \
        old.u ^= (old.u ^ new_.u) & (bits)(mask);                           \
        place = old.v;                                                      \
    } while (0)

#endif
