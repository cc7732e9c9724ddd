// What the core's files share. Nothing here knows Python, so all of it runs without the GIL.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define NO_ID INT64_MIN

// loops.c: the inner loops, for one type of token. Tokens need not be aligned; outputs must be.

typedef struct {
    int size;
    bool is_signed;
    int64_t (*load)(const uint8_t *token);
    // The largest token, taken as unsigned, so that a negative one is larger than any other.
    uint64_t (*largest)(const uint8_t *tokens, int64_t count);
    // Where `id` first occurs, or `count`.
    int64_t (*find)(const uint8_t *tokens, int64_t count, int64_t id);
    void (*copy)(const uint8_t *tokens, int64_t count, void *out, int out_size);
    // `first`, `first + step` and so on.
    void (*count_up)(void *out, int out_size, int64_t count, int64_t first, int64_t step);
    void (*flags)(const uint8_t *mask, int64_t count, uint8_t *out);
} Loops;

// `type` is a size in bytes, negative for signed tokens. NULL if there is no such type.
const Loops *loops_for(int type, bool plain);
// Makes what the loops wrote around the cache visible to other threads.
void loops_finish(void);

// sums.c

void sums_prepare(void);
uint32_t crc32c(const uint8_t *data, int64_t size, bool plain);

// guard.c

// Call it before `guarded`, from one thread at a time.
void guard_install(void);
// Returns false if `work` touched a page that its file no longer has.
bool guarded(void (*work)(void *), void *argument);

// rows.c

typedef struct {
    const uint8_t *data;
    int64_t size;
    int64_t skip; // How many bytes come before the first value.
    // A little-endian CRC-32C for each `sum_bytes` of the data, or NULL.
    const uint8_t *sums;
    int64_t sum_bytes;
    atomic_bool *is_checked;
} Bytes;

// Tokens that lie in samples, as in MDS. Both tables count from the start of the file.
typedef struct {
    const int64_t *offsets; // Each sample's first token, in bytes.
    const int64_t *edges;   // The same in tokens, and then the end.
    int64_t count, first_byte, first_token;
    int64_t size_at; // How far before its value a sample states its size. 0 if it does not.
    int has_shape;
    int dtype_byte; // Or -1.
} Samples;

typedef struct {
    int type;
    int64_t count;
    Bytes tokens, mask;
    Samples samples;
    bool is_indexed;
    const int64_t *starts; // The tokens that start a document, in order.
    int64_t num_starts;
} Block;

typedef struct {
    int64_t finds_documents, eos_id, bos_id, pad_id, vocab_size;
} Rule;

typedef struct {
    const Block *block;
    Rule rule;
    int64_t offset, length;
    bool continues; // Whether it goes on with the span of the run before.
} Run;

typedef struct {
    uint8_t *data;
    int size;
} Column;

// One line of a batch. With no `targets`, `inputs` takes all `width + 1` tokens.
typedef struct {
    const Run *runs;
    int64_t num_runs, width, filler_id;
    Column inputs, targets, loss_mask, segment_ids, position_ids;
} Line;

typedef enum { FINE, BAD_ID, BAD_TOKEN_SUM, BAD_MASK_SUM, BAD_SAMPLE, STALE, BAD_TABLE } Problem;

typedef struct {
    Problem problem;
    const Run *run;
    int64_t offset, id;
} Fault;

void prefetch_line(const Line *line);
// The caller has checked that the runs lie inside their blocks, and fit the line.
Fault write_line(const Line *line, bool plain);
