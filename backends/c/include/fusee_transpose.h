/* Copies between a strided array and a local tile that holds it transposed, in squares of 16-byte vectors. */
#ifndef FUSEE_TRANSPOSE_H
#define FUSEE_TRANSPOSE_H

#include "fusee_bits.h"

#if defined(__clang__) || __GNUC__ >= 12
#define FZ_SHUFFLE(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FZ_SHUFFLE(type, a, b, ...) __builtin_shuffle(a, b, (type){__VA_ARGS__})
#endif

/* Positions that take `count` elements from each of two vectors of n in turn, starting at `at`. */
#define FZ_ZIP_1(at, n) at, at + n
#define FZ_ZIP_2(at, n) FZ_ZIP_1(at, n), FZ_ZIP_1(at + 1, n)
#define FZ_ZIP_4(at, n) FZ_ZIP_2(at, n), FZ_ZIP_2(at + 2, n)
#define FZ_ZIP_8(at, n) FZ_ZIP_4(at, n), FZ_ZIP_4(at + 4, n)
#define FZ_UNROLLED _Pragma("GCC unroll 16")

/* Zipping the first half of a square's rows with the second half, log2(n) times, transposes it.
 * fz_turn moves array[row * step + column] to tile[column * pitch + row], or back. A last square that would stick out
 * steps back over its neighbour. */
#define FZ_TURN(bits, n, half)                                                                                         \
    typedef uint##bits##_t fz_row_##bits __attribute__((vector_size(16)));                                             \
    FZ_INLINE void fz_square_##bits(char *to, int64_t to_step, const char *from, int64_t from_step) {                  \
        fz_row_##bits rows[n], zipped[n];                                                                              \
        FZ_UNROLLED for (int k = 0; k < n; k++) __builtin_memcpy(rows + k, from + k * from_step, 16);                  \
        FZ_UNROLLED for (int round = 1; round < n; round *= 2) {                                                       \
            FZ_UNROLLED for (int k = 0; k < half; k++) {                                                               \
                zipped[2 * k] = FZ_SHUFFLE(fz_row_##bits, rows[k], rows[k + half], FZ_ZIP_##half(0, n));               \
                zipped[2 * k + 1] = FZ_SHUFFLE(fz_row_##bits, rows[k], rows[k + half], FZ_ZIP_##half(half, n));        \
            }                                                                                                          \
            FZ_UNROLLED for (int k = 0; k < n; k++) rows[k] = zipped[k];                                               \
        }                                                                                                              \
        FZ_UNROLLED for (int k = 0; k < n; k++) __builtin_memcpy(to + k * to_step, rows + k, 16);                      \
    }                                                                                                                  \
    FZ_INLINE void fz_turn_##bits(int back, void *tile, int64_t pitch, const void *array, int64_t step, int64_t rows,  \
                                  int64_t columns) {                                                                   \
        const int64_t size = bits / 8, side = rows < n || columns < n ? 1 : n;                                         \
        step *= size, pitch *= size;                                                                                   \
        const int64_t ahead = step * (columns * size < 256 ? 2048 / (columns * size) : 2 * n);                         \
        for (int64_t down = 0; down < rows; down += side) {                                                            \
            const int64_t row = down < rows - side ? down : rows - side;                                               \
            char *start = (char *)array + row * step;                                                                  \
            for (int64_t k = 0; k < side; k++)                                                                         \
                for (int64_t at = 0; at < columns * size; at += 64)                                                    \
                    __builtin_prefetch((const void *)((uintptr_t)start + (uintptr_t)(ahead + k * step + at)));         \
            for (int64_t across = 0; across < columns; across += side) {                                               \
                const int64_t column = across < columns - side ? across : columns - side;                              \
                char *outer = start + column * size, *inner = (char *)tile + column * pitch + row * size;              \
                if (side == 1) __builtin_memcpy(back ? outer : inner, back ? inner : outer, bits / 8);                 \
                else if (back) fz_square_##bits(outer, step, inner, pitch);                                            \
                else fz_square_##bits(inner, pitch, outer, step);                                                      \
            }                                                                                                          \
        }                                                                                                              \
    }
FZ_TURN(8, 16, 8)
FZ_TURN(16, 8, 4)
FZ_TURN(32, 4, 2)
FZ_TURN(64, 2, 1)

#endif
