/* Batched matrix products in portable C. The order of every sum is the same for any number of threads. */

typedef struct {
    const char *a, *b;
    char *c;
    int64_t size, m, n, k, a_down, a_across, b_down, b_across, rank; /* steps are in elements of `size` bytes */
    const int64_t *batch; /* for each axis, outermost first: its extent, a's step and b's step */
} fz_product;

/* A task is one tile of a result. Sums run over FZ_DEPTH terms at a time, which also keeps them accurate. */
enum { FZ_TILE = 64, FZ_DEPTH = 256, FZ_ROWS = 4, FZ_LANES = 8 };

/* The part of `whole` that is `task`'s, with `n` columns of a result whose rows are still `whole->n` apart. */
static fz_product fz_tile(const fz_product *whole, int64_t task) {
    fz_product p = *whole;
    int64_t down = (p.m + FZ_TILE - 1) / FZ_TILE, across = (p.n + FZ_TILE - 1) / FZ_TILE;
    int64_t item = task / across / down, i = task / across % down * FZ_TILE, j = task % across * FZ_TILE;
    p.a += i * p.a_down * p.size, p.b += j * p.b_across * p.size, p.c += ((item * p.m + i) * p.n + j) * p.size;
    for (int64_t axis = p.rank - 1; axis >= 0; item /= p.batch[3 * axis--]) {
        p.a += item % p.batch[3 * axis] * p.batch[3 * axis + 1] * p.size;
        p.b += item % p.batch[3 * axis] * p.batch[3 * axis + 2] * p.size;
    }
    p.m = fz_min(FZ_TILE, p.m - i), p.n = fz_min(FZ_TILE, p.n - j);
    for (int64_t row = 0; row < p.m; row++) memset(p.c + row * whole->n * p.size, 0, p.n * p.size);
    return p;
}

#define FZ_PRODUCTS(suffix, type)                                                                                      \
    /* Adds `sign` times a real product to c. With `parts` = 2 each operand is one part of a complex matrix. */        \
    static void fz_add_product_##suffix(const fz_product *p, const type *a, const type *b, type *c, int64_t c_down,    \
                                        int parts, type sign) {                                                        \
        type panel[FZ_DEPTH][FZ_LANES];                                                                                \
        for (int64_t start = 0; start < p->k; start += FZ_DEPTH) {                                                     \
            for (int64_t j = 0; j < p->n; j += FZ_LANES) {                                                             \
                int64_t depth = fz_min(FZ_DEPTH, p->k - start), width = fz_min(FZ_LANES, p->n - j);                    \
                for (int64_t k = 0; k < depth; k++)                                                                    \
                    for (int lane = 0; lane < FZ_LANES; lane++)                                                        \
                        panel[k][lane] =                                                                               \
                            lane < width ? b[((start + k) * p->b_down + (j + lane) * p->b_across) * parts] : 0;        \
                for (int64_t i = 0; i < p->m; i += FZ_ROWS) {                                                          \
                    type sums[FZ_ROWS][FZ_LANES] = {{0}};                                                              \
                    const type *rows[FZ_ROWS];                                                                         \
                    for (int row = 0; row < FZ_ROWS; row++) /* past the edge, the last row is repeated and dropped */  \
                        rows[row] = a + (fz_min(i + row, p->m - 1) * p->a_down + start * p->a_across) * parts;         \
                    for (int64_t k = 0, step = p->a_across * parts; k < depth; k++)                                    \
                        _Pragma("GCC unroll 4") for (int row = 0; row < FZ_ROWS; row++)                                \
                            for (int lane = 0; lane < FZ_LANES; lane++)                                                \
                                sums[row][lane] += rows[row][k * step] * panel[k][lane];                               \
                    for (int row = 0; row < fz_min(FZ_ROWS, p->m - i); row++)                                          \
                        for (int lane = 0; lane < width; lane++)                                                       \
                            c[((i + row) * c_down + j + lane) * parts] += sign * sums[row][lane];                      \
                }                                                                                                      \
            }                                                                                                          \
        }                                                                                                              \
    }                                                                                                                  \
    static void fz_multiply_##suffix(const int64_t *arguments, int64_t begin, int64_t end) {                           \
        const fz_product *whole = (const fz_product *)arguments[0];                                                    \
        int parts = whole->size / sizeof(type);                                                                        \
        for (int64_t task = begin; task < end; task++) {                                                               \
            fz_product p = fz_tile(whole, task);                                                                       \
            for (int x = 0; x < parts; x++)                                                                            \
                for (int y = 0; y < parts; y++)                                                                        \
                    fz_add_product_##suffix(&p, (const type *)p.a + x, (const type *)p.b + y, (type *)p.c + (x ^ y),   \
                                            whole->n, parts, x && y ? -1 : 1);                                         \
        }                                                                                                              \
    }
FZ_PRODUCTS(f32, float)
FZ_PRODUCTS(f64, double)

/* link: a function from above, then the numbers of an fz_product and its batch. given: its three pointers. */
static int fz_linked_matmul(fz_link *link, const int64_t *given) {
    const int64_t multiply = link[1], *n = link + 2;
    fz_product p = {(char *)given[0], (char *)given[1], (char *)given[2], n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n + 9};
    int64_t tasks = ((p.m + FZ_TILE - 1) / FZ_TILE) * ((p.n + FZ_TILE - 1) / FZ_TILE);
    for (int64_t axis = 0; axis < p.rank; axis++) tasks *= p.batch[3 * axis];
    int64_t each = fz_min(FZ_TILE, p.m) * fz_min(FZ_TILE, p.n) * p.k + 1000;
    if (tasks) fz_kernel((int64_t[]){multiply, tasks, 1 + 200000 / each, (int64_t)&p});
    return 0;
}
