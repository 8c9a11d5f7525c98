/* A matrix product of `real`s for AVX-512, where it beats NumPy's OpenBLAS. It is built on first use.
 *
 * A block of b is packed into panels that stay in the second-level cache. The rows of a are read six at a time,
 * in place unless a is transposed, against one panel: 24 vectors of sums.
 * A sum's order depends only on k, not on how the result is cut up. */
#include <stdint.h>

#define UNROLLED _Pragma("GCC unroll 8")
#define PREFETCH(pointer, bytes) __builtin_prefetch((const void *)((uintptr_t)(pointer) + (bytes)))
enum { ROWS = 6, VECTORS = 4, WIDTH = VECTORS * 64 / sizeof(real), DEPTH = 256, PANELS = 4 };
typedef real vector __attribute__((vector_size(64), aligned(sizeof(real))));

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Sets, or adds to, a panel's width of `rows` rows of c. */
__attribute__((noinline)) static void multiply(int64_t rows, int64_t depth, const real *a, int64_t a_down,
                                               int64_t a_across, const vector *panel, real *c, int64_t c_down, int adds) {
    vector sums[ROWS][VECTORS];
    const real *row[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        row[r] = a + least(r, rows - 1) * a_down; /* past the edge, the last row is repeated and dropped */
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = (vector){0}, PREFETCH(c, r * c_down * sizeof *c + 64 * v);
    }
#pragma GCC unroll 2
    for (int64_t p = 0; p < depth; p++, panel += VECTORS) {
        UNROLLED for (int v = 0; v < VECTORS; v++) PREFETCH(panel, 2048 + 64 * v);
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += row[r][p * a_across] * panel[v];
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        if (r >= rows) break;
        vector *target = (vector *)(c + r * c_down);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            if (adds) sums[r][v] += target[v];
            target[v] = sums[r][v];
        }
    }
}

void fz_gemm(int64_t m, int64_t n, int64_t k, const real *a, int64_t a_down, int64_t a_across, const real *b,
             int64_t b_down, int64_t b_across, real *c, int64_t c_down) {
    real panels[PANELS][DEPTH][WIDTH] __attribute__((aligned(64))), edge[ROWS][WIDTH], strip[DEPTH][ROWS];
    for (int64_t left = 0; left < n; left += PANELS * WIDTH) {
        for (int64_t start = 0; start < k; start += DEPTH) {
            int64_t depth = least(DEPTH, k - start), width = least(PANELS * WIDTH, n - left);
            for (int64_t p = 0; p < depth; p += b_across == 1 ? 1 : 16) /* a line of a transposed b at a time */
                for (int64_t j = 0; j < width; j += WIDTH) {
                    const real *from = b + (start + p) * b_down + (left + j) * b_across;
                    real *to = panels[j / WIDTH][p];
                    if (b_across == 1 && j + WIDTH <= width) __builtin_memcpy(to, from, sizeof **panels);
                    else for (int64_t x = 0, count = b_across == 1 ? 1 : least(16, depth - p); x < WIDTH; x++)
                        for (int64_t q = 0; q < count; q++)
                            to[q * WIDTH + x] = j + x < width ? from[x * b_across + q * b_down] : 0;
                }
            for (int64_t i = 0; i < m; i += ROWS) {
                const real *rows = a + i * a_down + start * a_across;
                for (int64_t p = 0; a_across != 1 && p < depth; p++) {
                    PREFETCH(rows + p * a_across, 64);
                    if (i + ROWS <= m) __builtin_memcpy(strip[p], rows + p * a_across, sizeof *strip);
                    else for (int64_t r = 0; r < m - i; r++) strip[p][r] = rows[p * a_across + r];
                }
                for (int64_t j = 0; j < width; j += WIDTH) {
                    int is_whole = j + WIDTH <= width;
                    real *target = c + i * c_down + left + j;
                    multiply(m - i, depth, a_across == 1 ? rows : *strip, a_down, a_across == 1 ? 1 : ROWS,
                             (const vector *)panels[j / WIDTH], is_whole ? target : *edge,
                             is_whole ? c_down : WIDTH, is_whole && start);
                    for (int64_t r = 0; !is_whole && r < least(ROWS, m - i); r++, target += c_down)
                        for (int64_t x = 0; x < width - j; x++) target[x] = start ? target[x] + edge[r][x] : edge[r][x];
                }
            }
        }
    }
}
