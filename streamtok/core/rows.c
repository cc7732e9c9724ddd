// Writes one line of a batch from runs of tokens. One rule labels every type of row:
//
// A span of n tokens fills n - 1 columns. A segment ends with its span, and with each column whose
// target starts a document. Such a column counts in the loss only if that target is the BOS.
#include <stdlib.h>
#include <string.h>

#include "core.h"

typedef struct {
    const Line *line;
    const Loops *loops;
    bool plain;
    int64_t column, segment_start, segment_id;
    // The span's latest token, whose target is the first token of the next stretch.
    bool has_previous, previous_is_indexed;
    int64_t previous;
} Pen;

static void *at(Column out, int64_t column) { return out.data + column * out.size; }

static void count_up(const Pen *pen, Column out, int64_t start, int64_t stop, int64_t first,
                     int64_t step) {
    if (out.data && start < stop)
        pen->loops->count_up(at(out, start), out.size, stop - start, first, step);
}

static void end_segment(Pen *pen, int64_t stop) {
    if (stop == pen->segment_start)
        return;
    count_up(pen, pen->line->segment_ids, pen->segment_start, stop, ++pen->segment_id, 0);
    count_up(pen, pen->line->position_ids, pen->segment_start, stop, 0, 1);
    pen->segment_start = stop;
}

static void cross(Pen *pen, const Rule *rule, int64_t column, int64_t target) {
    if (pen->line->loss_mask.data && (rule->bos_id == NO_ID || target != rule->bos_id))
        pen->line->loss_mask.data[column] = 0;
    end_segment(pen, column + 1);
}

// How many of some rising values are at most `value`.
static int64_t count_up_to(const int64_t *values, int64_t count, int64_t value) {
    int64_t low = 0;
    while (low < count) {
        int64_t middle = low + (count - low) / 2;
        if (values[middle] <= value)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

static uint32_t little_endian(const uint8_t *bytes) {
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

// Returns how many bytes from `start` come before the first damaged span: `size` if there is none.
static int64_t count_intact(const Bytes *bytes, int64_t start, int64_t size, bool plain) {
    if (!bytes->sums)
        return size;
    for (int64_t i = start / bytes->sum_bytes; i * bytes->sum_bytes < start + size; i++) {
        if (atomic_load_explicit(&bytes->is_checked[i], memory_order_relaxed))
            continue;
        int64_t first = i * bytes->sum_bytes, rest = bytes->size - first;
        int64_t length = rest < bytes->sum_bytes ? rest : bytes->sum_bytes;
        if (crc32c(bytes->data + first, length, plain) != little_endian(bytes->sums + 4 * i))
            return first > start ? first - start : 0;
        atomic_store_explicit(&bytes->is_checked[i], true, memory_order_relaxed);
    }
    return size;
}

// The column between two stretches of one span.
static void write_joint(Pen *pen, const Run *run, int64_t offset, int64_t token) {
    const Line *line = pen->line;
    const Block *block = run->block;
    int64_t column = pen->column++;
    if (line->targets.data) {
        count_up(pen, line->inputs, column, column + 1, pen->previous, 0);
        count_up(pen, line->targets, column, column + 1, token, 0);
    }
    if (line->loss_mask.data)
        line->loss_mask.data[column] =
            !block->mask.data || block->mask.data[block->mask.skip + offset];
    if (!run->rule.finds_documents)
        return;
    bool crosses;
    if (block->is_indexed) {
        int64_t count = count_up_to(block->starts, block->num_starts, offset);
        crosses = count > 0 && block->starts[count - 1] == offset;
    } else {
        crosses = pen->previous_is_indexed ||
                  (run->rule.eos_id != NO_ID && pen->previous == run->rule.eos_id) ||
                  (run->rule.bos_id != NO_ID && token == run->rule.bos_id);
    }
    if (crosses)
        cross(pen, &run->rule, column, token);
}

static void find_documents(Pen *pen, const Run *run, const uint8_t *tokens, int64_t offset,
                           int64_t pairs) {
    const Loops *loops = pen->loops;
    const Block *block = run->block;
    const uint8_t *targets = tokens + loops->size;
    int64_t start = block->is_indexed ? count_up_to(block->starts, block->num_starts, offset) : 0;
    int64_t eos = -1, bos = -1;
    for (int64_t from = 0; from < pairs;) {
        int64_t next;
        if (block->is_indexed) {
            while (start < block->num_starts && block->starts[start] <= offset + from)
                start++;
            next = start < block->num_starts ? block->starts[start] - offset - 1 : pairs;
        } else {
            if (eos < from)
                eos =
                    from + loops->find(tokens + from * loops->size, pairs - from, run->rule.eos_id);
            if (bos < from)
                bos = from +
                      loops->find(targets + from * loops->size, pairs - from, run->rule.bos_id);
            next = eos < bos ? eos : bos;
        }
        if (next < from || next >= pairs)
            return;
        cross(pen, &run->rule, pen->column + next, loops->load(targets + next * loops->size));
        from = next + 1;
    }
}

static Fault find_bad_id(const Pen *pen, const Run *run, const uint8_t *tokens, int64_t offset,
                         int64_t count) {
    const Loops *loops = pen->loops;
    uint64_t limit = (uint64_t)run->rule.vocab_size, sign = (uint64_t)1 << (8 * loops->size - 1);
    if (loops->is_signed && limit > sign)
        limit = sign;
    if (limit && loops->largest(tokens, count) >= limit)
        for (int64_t i = 0; i < count; i++)
            if (loops->largest(tokens + i * loops->size, 1) >= limit)
                return (Fault){BAD_ID, run, offset + i, loops->load(tokens + i * loops->size)};
    return (Fault){0};
}

// A stretch is `count` tokens from `offset` in the block, which lie side by side from `byte` on.
static Fault write_stretch(Pen *pen, const Run *run, int64_t byte, int64_t offset, int64_t count) {
    const Line *line = pen->line;
    const Loops *loops = pen->loops;
    const Block *block = run->block;
    const uint8_t *tokens = block->tokens.data + byte;
    int64_t pairs = count - 1;
    int64_t intact = count_intact(&block->tokens, byte, count * loops->size, pen->plain);
    if (intact < count * loops->size)
        return (Fault){BAD_TOKEN_SUM, run, offset + intact / loops->size, 0};
    if ((intact = count_intact(&block->mask, block->mask.skip + offset, count, pen->plain)) < count)
        return (Fault){BAD_MASK_SUM, run, offset + intact, 0};
    if (pen->has_previous)
        write_joint(pen, run, offset, loops->load(tokens));

    int64_t num_inputs = line->targets.data ? pairs : count;
    loops->copy(tokens, num_inputs, at(line->inputs, pen->column), line->inputs.size);
    if (line->targets.data)
        loops->copy(tokens + loops->size, pairs, at(line->targets, pen->column),
                    line->targets.size);
    if (line->loss_mask.data && block->mask.data)
        loops->flags(block->mask.data + block->mask.skip + offset + 1, pairs,
                     at(line->loss_mask, pen->column));
    else if (line->loss_mask.data)
        memset(at(line->loss_mask, pen->column), 1, (size_t)pairs);
    if (run->rule.finds_documents)
        find_documents(pen, run, tokens, offset, pairs);

    pen->column += pairs;
    pen->has_previous = true;
    pen->previous = loops->load(tokens + pairs * loops->size);
    pen->previous_is_indexed = block->is_indexed;
    return find_bad_id(pen, run, tokens, offset, count);
}

// Places come from the sizes of samples, so a header that says otherwise means other contents.
static bool header_agrees(const Block *block, int64_t byte, int64_t count, int token_size) {
    const Samples *samples = &block->samples;
    int length_code = (count > 0xFF) + (count > 0xFFFF), has_dtype = samples->dtype_byte >= 0;
    int64_t prefix = samples->has_shape ? has_dtype + 1 + (1 << length_code) : 0;
    if (!samples->size_at || byte - prefix < samples->size_at)
        return true; // It has none, or that lies far before the block.
    const uint8_t *value = block->tokens.data + byte - prefix;
    if (samples->has_shape &&
        (value[has_dtype] != 4 + length_code || (has_dtype && value[0] != samples->dtype_byte)))
        return false;
    return little_endian(value - samples->size_at) == prefix + count * token_size;
}

static bool is_sane(int64_t number) { return 0 <= number && number < (int64_t)1 << 58; }

static Fault write_run(Pen *pen, const Run *run) {
    const Block *block = run->block;
    const Samples *samples = &block->samples;
    int size = pen->loops->size;
    if (!samples->edges)
        return write_stretch(pen, run, block->tokens.skip + run->offset * size, run->offset,
                             run->length);
    for (int64_t offset = run->offset, stop = offset + run->length; offset < stop;) {
        int64_t token = samples->first_token + offset;
        int64_t i = count_up_to(samples->edges + 1, samples->count - 1, token);
        int64_t first = samples->edges[i], end = samples->edges[i + 1], start = samples->offsets[i];
        if (!is_sane(first) || !is_sane(end) || !is_sane(start) || first > token || end <= token)
            return (Fault){BAD_TABLE, run, offset, 0};
        int64_t count = end - token < stop - offset ? end - token : stop - offset;
        int64_t byte = start - samples->first_byte + (token - first) * size;
        if (byte < 0 || byte + count * size > block->tokens.size)
            return (Fault){BAD_TABLE, run, offset, 0};
        if (!header_agrees(block, start - samples->first_byte, end - first, size))
            return (Fault){BAD_SAMPLE, run, offset, 0};
        Fault fault = write_stretch(pen, run, byte, offset, count);
        if (fault.problem)
            return fault;
        offset += count;
    }
    return (Fault){0};
}

// A checksum reads the four quarters of its span side by side.
static void prefetch_unchecked(const Bytes *bytes, int64_t start, int64_t size) {
    int64_t first = start / bytes->sum_bytes, quarter = (bytes->sum_bytes + 3) / 4;
    for (int64_t i = first; i < first + 2 && i * bytes->sum_bytes < start + size; i++) {
        if (atomic_load_explicit(&bytes->is_checked[i], memory_order_relaxed))
            continue;
        for (int64_t nth = 0, at = i * bytes->sum_bytes; nth < 4 && at + 64 < bytes->size;
             nth++, at += quarter) {
            __builtin_prefetch(bytes->data + at, 0, 2);
            __builtin_prefetch(bytes->data + at + 64, 0, 2);
        }
    }
}

void prefetch_line(const Line *line) {
    const Column outputs[] = {line->inputs, line->targets, line->segment_ids, line->position_ids};
    for (int64_t nth = 0, column = 0; nth < line->num_runs; nth++) {
        const Run *run = &line->runs[nth];
        const Block *block = run->block;
        // Where two runs share a cache line, it is written through the cache, and so first read.
        column += run->length - !run->continues;
        for (int i = 0; i < 4; i++)
            if (outputs[i].data && column < line->width)
                __builtin_prefetch(at(outputs[i], column), 1);
        if (block->samples.edges)
            continue;
        // Rows lie far apart, and the processor does not prefetch across a page by itself.
        int size = abs(block->type);
        const uint8_t *start = block->tokens.data + block->tokens.skip + run->offset * size;
        int64_t bytes = run->length * size, next_page = 4096 - (int64_t)((uintptr_t)start % 4096);
        if (block->tokens.sums)
            prefetch_unchecked(&block->tokens, start - block->tokens.data, bytes);
        for (int64_t i = 0; i < 256 && i < bytes; i += 64) {
            __builtin_prefetch(start + i, 0, 2);
            if (next_page + i < bytes)
                __builtin_prefetch(start + next_page + i, 0, 2);
        }
    }
}

Fault write_line(const Line *line, bool plain) {
    Pen pen = {.line = line, .plain = plain, .loops = loops_for(1, plain)};
    int64_t pad_id = line->filler_id, width = line->width;
    for (int64_t i = 0; i < line->num_runs; i++) {
        const Run *run = &line->runs[i];
        if (!run->continues) {
            end_segment(&pen, pen.column);
            pen.has_previous = false;
        }
        pen.loops = loops_for(run->block->type, plain);
        pad_id = run->rule.pad_id;
        Fault fault = write_run(&pen, run);
        if (fault.problem)
            return fault;
    }
    end_segment(&pen, pen.column);
    if (line->targets.data)
        count_up(&pen, line->inputs, pen.column, width, pad_id, 0);
    else
        count_up(&pen, line->inputs, pen.column + pen.has_previous, width + 1, pad_id, 0);
    count_up(&pen, line->targets, pen.column, width, pad_id, 0);
    count_up(&pen, line->loss_mask, pen.column, width, 0, 0);
    count_up(&pen, line->segment_ids, pen.column, width, 0, 0);
    count_up(&pen, line->position_ids, pen.column, width, 0, 0);
    return (Fault){0};
}
