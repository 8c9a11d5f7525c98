/* The innermost loops of a matrix product, for any width of vector.
 *
 * c[i][j] is the sum over p of a[i][p] * b[p][j]. The lanes j are contiguous in b and c, and come in whole panels.
 * A few rows of a, read in place, meet one panel at a time, and their sums fill the registers.
 * A sum's order depends only on the number of terms. */
#ifndef FUSEE_PRODUCT_H
#define FUSEE_PRODUCT_H

#if defined(__AVX512F__)
enum { FZ_VECTOR_BYTES = 64, FZ_MOST_VECTORS = 4 };
#elif defined(__AVX__)
enum { FZ_VECTOR_BYTES = 32, FZ_MOST_VECTORS = 2 };
#elif defined(__aarch64__)
enum { FZ_VECTOR_BYTES = 16, FZ_MOST_VECTORS = 4 };
#else
enum { FZ_VECTOR_BYTES = 16, FZ_MOST_VECTORS = 2 };
#endif

/* Multiplications and additions are fused here alone, as in a BLAS. */
#ifdef __clang__
#define FZ_FUSING __attribute__((noinline))
#define FZ_FUSE _Pragma("clang fp contract(fast)")
#else
#define FZ_FUSING __attribute__((noinline, optimize("fp-contract=fast", "no-strict-aliasing")))
#define FZ_FUSE
#endif

/* With `adds`, what c holds is kept, times each lane's `scale` if there is one.
 * A b that comes from memory is asked for `AHEAD` terms early. */
#define FZ_MULTIPLY(name, real, ROWS, PANEL_BYTES, AHEAD)                                                              \
    FZ_FUSING static void name(int64_t rows, int64_t lanes, int64_t terms, const real *a, int64_t a_down,              \
                               int64_t a_along, const real *b, int64_t b_down, real *c, int64_t c_down, int adds,      \
                               const real *scale) {                                                                    \
        FZ_FUSE                                                                                                        \
        typedef real vector __attribute__((vector_size(FZ_VECTOR_BYTES), aligned(sizeof(real))));                      \
        enum { FITTING = PANEL_BYTES / FZ_VECTOR_BYTES, LANES = FZ_VECTOR_BYTES / sizeof(real) };                      \
        enum { VECTORS = FITTING < (int)FZ_MOST_VECTORS ? FITTING : (int)FZ_MOST_VECTORS };                            \
        enum { HEIGHT = VECTORS == (int)FZ_MOST_VECTORS && ROWS > 6 ? 6 : ROWS };                                      \
        for (int64_t i = 0; adds && scale && i < rows; i++) /* apart, or it would be fused only sometimes */           \
            for (int64_t j = 0; j < lanes; j += LANES) *(vector *)(c + i * c_down + j) *= *(const vector *)(scale + j);\
        for (int64_t j = 0; j < lanes; j += VECTORS * LANES)                                                           \
            for (int64_t i = 0; i < rows; i += HEIGHT) {                                                               \
                vector sums[HEIGHT][VECTORS];                                                                          \
                const real *row[HEIGHT], *panel = b + j;                                                               \
                FZ_UNROLLED for (int r = 0; r < HEIGHT; r++) {                                                         \
                    row[r] = a + (i + r < rows ? i + r : i) * a_down; /* past the edge, a row is done twice */         \
                    FZ_UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = (vector){0};                            \
                }                                                                                                      \
                for (int64_t p = 0, at = 0; p < terms; p++, at += a_along, panel += b_down) {                          \
                    if (AHEAD) FZ_PREFETCH(panel, AHEAD * b_down, VECTORS * LANES, 0);                                 \
                    FZ_UNROLLED for (int r = 0; r < HEIGHT; r++)                                                       \
                        FZ_UNROLLED for (int v = 0; v < VECTORS; v++)                                                  \
                            sums[r][v] += row[r][at] * ((const vector *)panel)[v];                                     \
                }                                                                                                      \
                FZ_UNROLLED for (int r = 0; r < HEIGHT; r++) {                                                         \
                    if (i + r >= rows) break;                                                                          \
                    vector *target = (vector *)(c + (i + r) * c_down + j);                                             \
                    FZ_UNROLLED for (int v = 0; v < VECTORS; v++) {                                                    \
                        if (adds) sums[r][v] += target[v];                                                             \
                        target[v] = sums[r][v];                                                                        \
                    }                                                                                                  \
                }                                                                                                      \
            }                                                                                                          \
    }

#define FZ_HAS_INFINITY(name, type)                                                                                    \
    FZ_INLINE int name(const type *sums, int64_t rows, int64_t lanes, int64_t pitch) {                                 \
        int any = 0;                                                                                                   \
        for (int64_t row = 0; row < rows; row++)                                                                       \
            for (int64_t lane = 0; lane < lanes; lane++) any |= __builtin_isinf(sums[row * pitch + lane]) != 0;        \
        return any;                                                                                                    \
    }
FZ_HAS_INFINITY(fz_has_infinity_f32, float)
FZ_HAS_INFINITY(fz_has_infinity_f64, double)

#endif
