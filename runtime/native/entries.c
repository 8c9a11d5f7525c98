/* Calls NumPy's own C functions from a nest. Each has the form of a ufunc's inner loop. */

#include <fenv.h>

typedef void inner_loop(char **arguments, const int64_t *dimensions, const int64_t *steps, void *data);

typedef struct {
    int64_t link;
    inner_loop *loop;
    void *data;
    int64_t copied; /* bytes of the first operand, if the loop overwrites it: it works on the first result instead */
    int64_t operands, pointers, rank;
    int64_t dimensions_and_steps[];
} entry;

/* given: the operands, the results, and where to say whether it failed, which NumPy signals as an invalid operation. */
int fz_linked_entry(fz_link *link, const int64_t *given) {
    const entry *e = (const entry *)link;
    char *arguments[e->pointers];
    int count = 0;
    for (int n = 0; n < e->pointers - 1; n++) {
        if (e->copied && n == e->operands) arguments[0] = memcpy((char *)given[n], arguments[0], e->copied);
        else arguments[count++] = (char *)given[n];
    }
    feclearexcept(FE_INVALID);
    e->loop(arguments, e->dimensions_and_steps, e->dimensions_and_steps + e->rank, e->data);
    *(int64_t *)given[e->pointers - 1] = fetestexcept(FE_INVALID) != 0;
    return 0;
}

/* The same from a table. arguments: the number of an entry's words, those after its link, and then what it is given. */
int fz_entry(const int64_t *arguments) { return fz_linked_entry((fz_link *)arguments, arguments + 1 + arguments[0]); }

/* link: a function that draws a number. given: where its generator's address is, and where to put the number. */
int fz_linked_draw(fz_link *link, const int64_t *given) {
    *(double *)given[1] = ((double (*)(void *))link[1])(*(void **)given[0]);
    return 0;
}

static void signal_whether(int failed) { failed ? feraiseexcept(FE_INVALID) : feclearexcept(FE_INVALID); }

/* arguments: the rows, how much of each to sort, and the results. */
void fz_sort_rows(char **arguments, const int64_t *dimensions, const int64_t *steps, int (*sort)(void *, int64_t, void *)) {
    int64_t length = *(int64_t *)arguments[1], failed = 0;
    for (int64_t row = 0; row < dimensions[0]; row++) {
        failed |= sort(memcpy(arguments[2] + row * steps[2], arguments[0] + row * steps[0], length * steps[3]), length, 0);
    }
    signal_whether(failed != 0);
}

void fz_argsort_rows(char **arguments, const int64_t *dimensions, const int64_t *steps, int (*sort)(void *, void *, int64_t, void *)) {
    int64_t length = *(int64_t *)arguments[1], failed = 0;
    for (int64_t row = 0; row < dimensions[0]; row++) {
        int64_t *positions = (int64_t *)(arguments[2] + row * steps[2]);
        for (int64_t n = 0; n < length; n++) positions[n] = n;
        if (length > 1) failed |= sort(arguments[0] + row * steps[0], positions, length, 0);
    }
    signal_whether(failed != 0);
}
