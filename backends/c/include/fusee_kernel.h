/* What every generated kernel includes. */
#ifndef FUSEE_KERNEL_H
#define FUSEE_KERNEL_H

#include "fusee_math_f32.h"
#include "fusee_math_f64.h"
#include "fusee_nest.h"
#include "fusee_product.h"
#include "fusee_transpose.h"

/* One launch argument. A narrow scalar sits in the low bytes. */
typedef union {
    void *pointer;
    float f32;
    double f64;
    int8_t i8;
    int16_t i16;
    int32_t i32;
    int64_t i64;
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    uint64_t u64;
} fz_argument;

#define FZ_ALIGNED __attribute__((aligned(64)))

/* Declares an integer whose value the compiler doesn't know. */
#define FZ_HIDE(name, value) \
    int64_t name = value;    \
    __asm__("" : "+r"(name))

/* Asks for `count` elements from `index` on. They may lie outside the array, so the address is an integer. */
#define FZ_PREFETCH(pointer, index, count, writing)                  \
    for (unsigned at = 0; at < (count) * sizeof *(pointer); at += 64) \
    __builtin_prefetch((const void *)((uintptr_t)(pointer) + (uintptr_t)(index) * sizeof *(pointer) + at), writing)

/* An index that wraps is mostly within a turn of its range, and a division takes as long as dozens of tests. */
FZ_INLINE int64_t fz_modulo(int64_t a, int64_t b) {
    if (b > 0 && a > -b && a <= b) return a == b ? 0 : a;
    return a % b;
}
/* Stein's algorithm. */
FZ_INLINE uint64_t fz_gcd(uint64_t a, uint64_t b) {
    if (!a || !b) return a | b;
    int shared_twos = __builtin_ctzll(a | b);
    for (a >>= __builtin_ctzll(a); b;) {
        b >>= __builtin_ctzll(b);
        uint64_t least = a < b ? a : b;
        b = a + b - 2 * least, a = least;
    }
    return a << shared_twos;
}

FZ_INLINE int64_t fz_min(int64_t a, int64_t b) { return a < b ? a : b; }
FZ_INLINE int64_t fz_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* How many of some tasks, whose work is `work` in all, make up a `chunk`. */
FZ_INLINE int64_t fz_grain(int64_t chunk, int64_t tasks, int64_t work) {
    return work < 2 * chunk ? tasks + 1 : fz_max(1, (int64_t)((double)chunk * tasks / work));
}

FZ_INLINE int32_t fz_any(const int32_t *flags, int count) {
    int32_t any = 0;
    for (int lane = 0; lane < count; lane++) any |= flags[lane];
    return any;
}

/* Whether the lowest bit of any byte differs from `bit`. The count is a multiple of eight. */
FZ_INLINE int fz_any_byte(const uint8_t *bytes, int count, int bit) {
    uint64_t any = 0, word, ones = 0x0101010101010101;
    for (int at = 0; at < count; at += 8) __builtin_memcpy(&word, bytes + at, 8), any |= word ^ bit * ones;
    return (any & ones) != 0;
}

/* The library's fmod finds the quotient bit by bit. One division finds it, or one more, if it is small enough to be
 * whole, and a fused multiply-add then leaves the remainder exactly. The library's is behind a call of our own,
 * or clang would take it for one cheap instruction and run it for every element. */
#define FZ_FMOD(suffix, type, f, whole)                                                                    \
    __attribute__((noinline, unused)) static type fz_slow_fmod_##suffix(type x, type y) {                  \
        return __builtin_fmod##f(x, y);                                                                    \
    }                                                                                                      \
    FZ_INLINE int fz_is_near_##suffix(type x, type y) {                                                    \
        return FZ_FAST_FMA & (__builtin_fabs##f(x) / __builtin_fabs##f(y) < whole) &                       \
               (__builtin_fabs##f(y) < __builtin_inf##f());                                                \
    }                                                                                                      \
    FZ_INLINE type fz_fmod_near_##suffix(type x, type y) {                                                 \
        type a = __builtin_fabs##f(x), b = __builtin_fabs##f(y);                                           \
        type rest = __builtin_fma##f(-__builtin_trunc##f(a / b), b, a);                                    \
        return __builtin_copysign##f(rest < 0 ? rest + b : rest, x);                                       \
    }                                                                                                      \
    FZ_INLINE type fz_fmod_##suffix(type x, type y) {                                                      \
        return fz_is_near_##suffix(x, y) ? fz_fmod_near_##suffix(x, y) : fz_slow_fmod_##suffix(x, y);      \
    }                                                                                                      \
    __attribute__((noinline, unused)) static void fz_fmod_##suffix##_block(type *restrict out, const type *x, \
                                                                           const type *y, int n) {         \
        int all_near = FZ_FAST_FMA;                                                                        \
        for (int i = 0; FZ_FAST_FMA && i < n; i++) {                                                       \
            out[i] = fz_fmod_near_##suffix(x[i], y[i]);                                                    \
            all_near &= fz_is_near_##suffix(x[i], y[i]);                                                   \
        }                                                                                                  \
        for (int i = 0; !all_near && i < n; i++) out[i] = fz_fmod_##suffix(x[i], y[i]);                    \
    }
FZ_FMOD(f32, float, f, 0x1p23f)
FZ_FMOD(f64, double, , 0x1p52)

/* Records a failed check. The smallest report wins, so the error doesn't depend on the threads' timing.
 * The record's first word says that some check has failed, and a slot for each site follows. */
__attribute__((noinline, cold, unused)) static void fz_fail(int64_t *errors, int64_t site, int64_t report) {
    int64_t *slot = errors + 1 + site, seen = __atomic_load_n(slot, __ATOMIC_RELAXED);
    while ((seen == 0 || report < seen) &&
           !__atomic_compare_exchange_n(slot, &seen, report, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
    __atomic_store_n(errors, 1, __ATOMIC_RELAXED);
}

/* Moves `*recent` into `*total` and keeps the rounding error in `*lost` (Knuth's two-sum). */
#define FZ_COMPENSATED(suffix, type)                                                         \
    FZ_INLINE void fz_carry_##suffix(type *total, type *lost, type *recent) {                \
        type sum = *total + *recent, taken = sum - *total;                                   \
        *lost += (*total - (sum - taken)) + (*recent - taken);                               \
        *total = sum;                                                                        \
        *recent = 0;                                                                         \
    }                                                                                        \
    /* Once the total is infinite its error is NaN, and must be left out. */                 \
    FZ_INLINE type fz_settle_##suffix(type total, type lost, type recent) {                  \
        return total + (fz_select_##suffix(lost - lost == 0, lost, 0) + recent);             \
    }
FZ_COMPENSATED(f32, float)
FZ_COMPENSATED(f64, double)

#endif
