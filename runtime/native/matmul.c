/* Batched matrix products through BLAS. `matmul.py` lays out the arguments. */

typedef struct {
    int64_t library[4]; /* gemm, gemv, and the functions that get and set the thread count */
    int64_t size, is_complex; /* of an element */
    char *a, *b, *c;
    int64_t m, n, k, a_transposed, lda, b_transposed, ldb, rank;
    struct { int64_t extent, a_step, b_step; } batch[]; /* in elements, outermost first */
} product;

static const float ONE_F32[2] = {1, 0}, ZERO_F32[2];
static const double ONE_F64[2] = {1, 0}, ZERO_F64[2];

static int is_single(const product *p) { return p->size == (p->is_complex ? 8 : 4); }
static const void *one(const product *p) { return is_single(p) ? (const void *)ONE_F32 : ONE_F64; }
static const void *zero(const product *p) { return is_single(p) ? (const void *)ZERO_F32 : ZERO_F64; }

static int64_t batch_size(const product *p) {
    int64_t size = 1;
    for (int axis = 0; axis < p->rank; axis++) size *= p->batch[axis].extent;
    return size;
}

static void operands(const product *p, int64_t item, char **a, char **b, char **c) {
    *a = p->a, *b = p->b, *c = p->c + item * p->m * p->n * p->size;
    for (int axis = p->rank - 1; axis >= 0; item /= p->batch[axis--].extent) {
        *a += item % p->batch[axis].extent * p->batch[axis].a_step * p->size;
        *b += item % p->batch[axis].extent * p->batch[axis].b_step * p->size;
    }
}

enum { ROW_MAJOR = 101, PLAIN = 111 }; /* CBLAS's numbers; PLAIN + 1 is transposed */
#define BY_TYPE(CALL)                                           \
    if (p->is_complex) CALL(const void *, one(p), zero(p));     \
    else if (is_single(p)) CALL(float, 1, 0);                   \
    else CALL(double, 1, 0)

static void gemm(const product *p, int64_t m, int64_t n, char *a, char *b, char *c) {
#define GEMM(scalar, alpha, beta)                                                                                   \
    ((void (*)(int, int, int, int64_t, int64_t, int64_t, scalar, void *, int64_t, void *, int64_t, scalar, void *,  \
               int64_t))p->library[0])(ROW_MAJOR, PLAIN + p->a_transposed, PLAIN + p->b_transposed, m, n, p->k,     \
                                       alpha, a, p->lda, b, p->ldb, beta, c, p->n)
    BY_TYPE(GEMM);
}

/* y = matrix x, for a matrix of `length` by k that is stored as its transpose if `transposed`. */
static void gemv(const product *p, int64_t length, int transposed, char *matrix, int64_t ld, char *x, int64_t step, char *y) {
    memset(y, 0, length * p->size); /* some BLAS releases multiply what is there by zero */
#define GEMV(scalar, alpha, beta)                                                                                   \
    ((void (*)(int, int, int64_t, int64_t, scalar, void *, int64_t, void *, int64_t, scalar, void *,                \
               int64_t))p->library[1])(ROW_MAJOR, PLAIN + transposed, transposed ? p->k : length,                   \
                                       transposed ? length : p->k, alpha, matrix, ld, x, step, beta, y, 1)
    BY_TYPE(GEMV);
}

/* arguments: the product, and the rows and columns of one tile of a result. */
static void multiply_tiles(const int64_t *arguments, int64_t begin, int64_t end) {
    const product *p = (const product *)arguments[0];
    int64_t rows = arguments[1], columns = arguments[2];
    int64_t down = (p->m + rows - 1) / rows, across = (p->n + columns - 1) / columns;
    for (int64_t task = begin; task < end; task++) {
        int64_t i = task / across % down * rows, j = task % across * columns;
        int64_t m = p->m - i < rows ? p->m - i : rows, n = p->n - j < columns ? p->n - j : columns;
        char *a, *b, *c;
        operands(p, task / across / down, &a, &b, &c);
        a += i * (p->a_transposed ? 1 : p->lda) * p->size;
        b += j * (p->b_transposed ? p->ldb : 1) * p->size;
        c += (i * p->n + j) * p->size;
        if (p->n == 1) gemv(p, m, p->a_transposed, a, p->lda, b, p->b_transposed ? 1 : p->ldb, c);
        else if (p->m == 1) gemv(p, n, !p->b_transposed, b, p->ldb, a, p->a_transposed ? p->lda : 1, c);
        else gemm(p, m, n, a, b, c);
    }
}

/* While any product is running, the BLAS's own threads are off and ours share the tiles: two pools would fight. */
static struct {
    int lock, holders, before;
    void (*set_threads)(int);
} blas;

static void forget_holders(void) { /* a forked child has none of the threads that were multiplying */
    if (blas.holders) blas.set_threads(blas.before);
    blas.lock = blas.holders = 0;
}

static void hold_blas_threads(const product *p, int change) {
    if (!p->library[2]) return;
    while (__atomic_exchange_n(&blas.lock, 1, __ATOMIC_ACQUIRE)) sched_yield();
    if (!blas.set_threads) pthread_atfork(0, 0, forget_holders);
    blas.set_threads = (void (*)(int))p->library[3];
    if (!blas.holders) blas.before = ((int (*)(void))p->library[2])();
    if (!blas.holders || !(blas.holders + change)) blas.set_threads(blas.holders ? blas.before : 1);
    blas.holders += change;
    __atomic_store_n(&blas.lock, 0, __ATOMIC_RELEASE);
}

#define PRODUCT_CHUNK 1000000 /* multiplications that are worth handing to another thread */

int fz_blas(const int64_t *arguments) {
    const product *p = (const product *)arguments;
    if (!p->m || !p->k) return memset(p->c, 0, p->m * p->n * p->size), 0; /* a length that only the run could tell */
    int64_t items = batch_size(p), rows = p->m, columns = p->n, tiles = 1;
    int64_t work = p->m * p->n * p->k * (p->m == 1 || p->n == 1 ? 16 : 1) + 2000;
    /* Each tile packs its operands anew, so there are only as many as keep every thread equally busy. */
    while (p->library[2] && items * tiles < 4 * thread_limit && items * tiles % thread_limit && work / tiles > 2 * PRODUCT_CHUNK) {
        int64_t *longer = rows >= columns ? &rows : &columns;
        if (*longer <= 32) break;
        *longer = (*longer + 31) / 32 * 16;
        tiles = ((p->m + rows - 1) / rows) * ((p->n + columns - 1) / columns);
    }
    int is_small = items * work < PRODUCT_CHUNK / 8; /* the BLAS won't thread it either */
    if (!is_small) hold_blas_threads(p, 1);
    int64_t grain = p->library[2] ? 1 + PRODUCT_CHUNK * tiles / work : items;
    fz_parallel(multiply_tiles, (int64_t[]){(int64_t)p, rows, columns}, items * tiles, grain, 0);
    if (!is_small) hold_blas_threads(p, -1);
    return 0;
}

/* link: the number of words in a `product`, and then those. given: its three pointers. */
int fz_linked_product(fz_link *link, const int64_t *given) {
    int64_t words[link[1]];
    memcpy(words, link + 2, sizeof words);
    product *p = (product *)words;
    memcpy(&p->a, given, 3 * sizeof(char *));
    if (given[3] >= 0) p->m = given[3];
    if (given[4] >= 0) p->k = given[4];
    return fz_blas(words);
}
