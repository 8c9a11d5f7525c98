/* Finds where a vector of truths is true. Threads count their pieces, and then each writes its own. */

#define POSITIONS_PIECE 65536 /* truths, at least */
#define MOST_PIECES 256
#define ALL_TRUE 0x0101010101010101

typedef struct {
    const uint8_t *mask;
    int64_t *found, length, piece, starts[MOST_PIECES + 1];
} search;

static uint64_t eight_truths(const uint8_t *mask) {
    uint64_t word;
    memcpy(&word, mask, sizeof word);
    return word;
}

/* The branch on a word is seldom mispredicted, since at most densities nearly all words or nearly none are zero. */
static void write_positions(const uint8_t *mask, int64_t at, int64_t end, int64_t *found, const int64_t *limit) {
    for (; at + 8 <= end && found + 8 <= limit; at += 8) {
        uint64_t word = eight_truths(mask + at);
        if (!word) continue;
        if (word == ALL_TRUE) for (int n = 0; n < 8; n++) *found++ = at + n;
        else if (word & (word - 1)) for (int n = 0; n < 8; n++) *found = at + n, found += mask[at + n];
        else *found++ = at + __builtin_ctzll(word) / 8;
    }
    for (; at < end && found < limit; at++) {
        while (at + 8 < end && !eight_truths(mask + at)) at += 8;
        *found = at, found += mask[at];
    }
}

static int64_t end_of_piece(const search *s, int64_t piece) {
    return (piece + 1) * s->piece < s->length ? (piece + 1) * s->piece : s->length;
}

static void count_pieces(const int64_t *arguments, int64_t begin, int64_t end) {
    search *s = (search *)arguments;
    for (int64_t piece = begin; piece < end; piece++) {
        int64_t count = 0, at = piece * s->piece, last = end_of_piece(s, piece);
        for (; at + 8 <= last; at += 8) count += eight_truths(s->mask + at) * ALL_TRUE >> 56;
        for (; at < last; at++) count += s->mask[at];
        s->starts[piece + 1] = count;
    }
}

static void write_pieces(const int64_t *arguments, int64_t begin, int64_t end) {
    const search *s = (const search *)arguments;
    for (int64_t n = begin; n < end; n++)
        write_positions(s->mask, n * s->piece, end_of_piece(s, n), s->found + s->starts[n], s->found + s->starts[n + 1]);
}

/* It has the form of a ufunc's inner loop. arguments: the truths, how many there are, and the result. */
void fz_positions(char **arguments, const int64_t *dimensions, const int64_t *steps, void *data) {
    search s;
    s.mask = (uint8_t *)arguments[0], s.length = *(int64_t *)arguments[1], s.found = (int64_t *)arguments[2];
    s.piece = POSITIONS_PIECE + s.length / MOST_PIECES, s.starts[0] = 0;
    int64_t pieces = (s.length + s.piece - 1) / s.piece;
    if (pieces < 2 || thread_limit == 1) return write_positions(s.mask, 0, s.length, s.found, s.found + s.length);
    fz_parallel(count_pieces, (int64_t *)&s, pieces, 4, 0);
    for (int64_t piece = 0; piece < pieces; piece++) s.starts[piece + 1] += s.starts[piece];
    fz_parallel(write_pieces, (int64_t *)&s, pieces, 1, 0);
}
