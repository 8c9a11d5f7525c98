/* Queues calls of cuBLAS and cuFFT. For cuBLAS, a `product`'s library is the function, cublasSetStream, a handle and a stream. */

static int set_cublas_stream(const product *p) { return ((int (*)(int64_t, int64_t))p->library[1])(p->library[2], p->library[3]); }

/* cuBLAS is column-major, so it is asked for the transposed product, b' a'. */
int fz_cublas_product(const int64_t *arguments) {
    typedef int batched(void *, int, int, int64_t, int64_t, int64_t, const void *, void *, int64_t, int64_t, void *,
                        int64_t, int64_t, const void *, void *, int64_t, int64_t, int64_t);
    const product *p = (const product *)arguments;
    void *handle = (void *)p->library[2];
    int status = set_cublas_stream(p);
    int64_t together = p->batch[p->rank - 1].extent, items = batch_size(p);
    for (int64_t item = 0; item < items && !status; item += together) {
        char *a, *b, *c;
        operands(p, item, &a, &b, &c);
        status = ((batched *)p->library[0])(handle, p->b_transposed, p->a_transposed, p->n, p->m, p->k, one(p), b, p->ldb,
                                            p->batch[p->rank - 1].b_step, a, p->lda, p->batch[p->rank - 1].a_step,
                                            zero(p), c, p->n, p->m * p->n, together);
    }
    return status ? CUBLAS_FAILED + status : 0;
}

/* arguments: geam, whether to solve with the transpose of a's lower triangle, and a `product` with trsm for its function. */
int fz_cublas_solve(const int64_t *arguments) {
    typedef int geam(int64_t, int, int, int64_t, int64_t, const void *, void *, int64_t, const void *, void *, int64_t, void *, int64_t);
    typedef int trsm(int64_t, int, int, int, int, int64_t, int64_t, const void *, void *, int64_t, void *, int64_t);
    const product *p = (const product *)(arguments + 2);
    int status = set_cublas_stream(p), is_upper = !p->a_transposed, is_right = p->n > 1; /* one row is also one column */
    int turns = (p->a_transposed != arguments[1]) == is_right;
    int64_t rows = is_right ? p->n : p->m, columns = is_right ? p->m : 1;
    for (int64_t item = 0; item < batch_size(p) && !status; item++) {
        char *a, *b, *c;
        operands(p, item, &a, &b, &c);
        status = ((geam *)arguments[0])(p->library[2], p->b_transposed, 0, p->n, p->m, one(p), b, p->ldb, zero(p), c, p->n, c, p->n);
        if (!status) status = ((trsm *)p->library[0])(p->library[2], is_right, is_upper, turns, 0, rows, columns, one(p), a, p->lda, c, rows);
    }
    return status ? CUBLAS_FAILED + status : 0;
}

typedef struct {
    int (*set_stream)(int, void *), (*set_work_area)(int, void *), (*execute)(int, void *, void *, int);
    int (*copy)(void *, void *, size_t, void *);
    const int64_t *plans; /* the work area, and then a handle for each of the table's transforms */
    void *stream;
    int64_t number, direction, overwrites, bytes;
    char *operand, *result, *spare;
} transform;

/* cuFFT needs even a real operand to be aligned as a complex one. */
int fz_cufft(const int64_t *arguments) {
    const transform *t = (const transform *)arguments;
    int plan = t->plans[1 + t->number], copies = t->overwrites || (intptr_t)t->operand % 16;
    int status = copies ? t->copy(t->spare, t->operand, t->bytes, t->stream) : 0;
    if (status) return status;
    status = t->set_stream(plan, t->stream);
    if (!status) status = t->set_work_area(plan, (void *)t->plans[0]);
    if (!status) status = t->execute(plan, copies ? t->spare : t->operand, t->result, t->direction);
    return status ? CUFFT_FAILED + status : 0;
}
