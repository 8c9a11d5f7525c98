/* Classifies the rows of float32 that arrive on standard input, and prints each row's probabilities. */
#include <stdio.h>

#include "classify.h"

enum { ROWS = 4, FEATURES = 16, CLASSES = 3 };

int main(void) {
    float x[ROWS * FEATURES], probabilities[ROWS * CLASSES];
    if (fread(x, sizeof x, 1, stdin) != 1) return 2;
    int code = classify(x, 0.5, probabilities);
    if (code) {
        fprintf(stderr, "%s\n", classify_error(code));
        return 1;
    }
    for (int n = 0; n < ROWS * CLASSES; n++) printf("%.9g%c", probabilities[n], (n + 1) % CLASSES ? ' ' : '\n');
    return 0;
}
