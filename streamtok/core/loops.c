// The inner loops, for each type of token: once in plain C, and on x86-64 once more for AVX2.
#include <string.h>

#include "core.h"

#define FIND_STEP 64

// Runs `statement` with `to` pointing at integers of the output's size.
#define FOR_SIZE(out, size, statement)                                                             \
    if (size == 1) {                                                                               \
        uint8_t *restrict to = out;                                                                \
        statement;                                                                                 \
    } else if (size == 2) {                                                                        \
        uint16_t *restrict to = out;                                                               \
        statement;                                                                                 \
    } else if (size == 4) {                                                                        \
        uint32_t *restrict to = out;                                                               \
        statement;                                                                                 \
    } else {                                                                                       \
        uint64_t *restrict to = out;                                                               \
        statement;                                                                                 \
    }

#define LABEL_LOOPS(kind, attributes)                                                              \
    attributes static void kind##_count_up(void *out, int size, int64_t count, int64_t first,      \
                                           int64_t step) {                                         \
        uint64_t value = (uint64_t)first;                                                          \
        FOR_SIZE(out, size, for (int64_t i = 0; i < count; i++, value += step) to[i] = value)      \
    }                                                                                              \
    attributes static void kind##_flags(const uint8_t *restrict mask, int64_t count,               \
                                        uint8_t *restrict out) {                                   \
        for (int64_t i = 0; i < count; i++)                                                        \
            out[i] = mask[i] != 0;                                                                 \
    }

#define TOKEN_LOOPS(kind, attributes, T, U)                                                        \
    attributes static uint64_t kind##_largest_##T(const uint8_t *tokens, int64_t count) {          \
        U largest = 0;                                                                             \
        for (int64_t i = 0; i < count; i++) {                                                      \
            U token = (U)at_##T(tokens, i);                                                        \
            largest = token > largest ? token : largest;                                           \
        }                                                                                          \
        return largest;                                                                            \
    }                                                                                              \
    attributes static int64_t kind##_find_##T(const uint8_t *tokens, int64_t count, int64_t id) {  \
        if (id == NO_ID || (int64_t)(T)id != id)                                                   \
            return count;                                                                          \
        int64_t at = 0;                                                                            \
        for (; at + FIND_STEP <= count; at += FIND_STEP) {                                         \
            U found = 0;                                                                           \
            for (int i = 0; i < FIND_STEP; i++)                                                    \
                found |= at_##T(tokens, at + i) == (T)id;                                          \
            if (found)                                                                             \
                break;                                                                             \
        }                                                                                          \
        while (at < count && at_##T(tokens, at) != (T)id)                                          \
            at++;                                                                                  \
        return at;                                                                                 \
    }                                                                                              \
    attributes static void kind##_copy_##T(const uint8_t *restrict tokens, int64_t count,          \
                                           void *out, int size) {                                  \
        FOR_SIZE(out, size, for (int64_t i = 0; i < count; i++) to[i] = at_##T(tokens, i))         \
    }

#define PLAIN(T, U, widen)                                                                         \
    static inline T at_##T(const uint8_t *tokens, int64_t index) {                                 \
        T token;                                                                                   \
        memcpy(&token, tokens + index * sizeof(T), sizeof(T));                                     \
        return token;                                                                              \
    }                                                                                              \
    static int64_t load_##T(const uint8_t *token) { return (int64_t)at_##T(token, 0); }            \
    TOKEN_LOOPS(plain, , T, U)

#define EACH_TYPE(DO)                                                                              \
    DO(uint8_t, uint8_t, _mm256_cvtepu8_epi64)                                                     \
    DO(uint16_t, uint16_t, _mm256_cvtepu16_epi64)                                                  \
    DO(uint32_t, uint32_t, _mm256_cvtepu32_epi64)                                                  \
    DO(uint64_t, uint64_t, _mm256_castsi128_si256)                                                 \
    DO(int8_t, uint8_t, _mm256_cvtepi8_epi64)                                                      \
    DO(int16_t, uint16_t, _mm256_cvtepi16_epi64)                                                   \
    DO(int32_t, uint32_t, _mm256_cvtepi32_epi64)                                                   \
    DO(int64_t, uint64_t, _mm256_castsi128_si256)

#define ENTRY(kind, writer, T)                                                                     \
    {sizeof(T),       (T) - 1 < 1,       load_##T,          kind##_largest_##T,                    \
     kind##_find_##T, writer##_copy_##T, writer##_count_up, kind##_flags},
#define PLAIN_ENTRY(T, U, widen) ENTRY(plain, plain, T)

LABEL_LOOPS(plain, )
EACH_TYPE(PLAIN)
static const Loops plain_loops[] = {EACH_TYPE(PLAIN_ENTRY)};

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

// Writing is the limit. Wide outputs go around the cache, a whole line at a time: that saves
// reading each line first, and leaves the cache to the training loop.
static int64_t before_a_line(const void *out, int size, int64_t count) {
    int64_t before = (int64_t)(-(uintptr_t)out % 64) / size;
    return before < count ? before : count;
}

#define VECTOR(T, U, widen)                                                                        \
    TOKEN_LOOPS(avx2, AVX2, T, U)                                                                  \
    AVX2 static inline __m256i four_##T(const uint8_t *tokens, int64_t index) {                    \
        const uint8_t *from = tokens + index * sizeof(T);                                          \
        if (sizeof(T) == 8)                                                                        \
            return _mm256_loadu_si256((const __m256i *)from);                                      \
        if (sizeof(T) == 4)                                                                        \
            return widen(_mm_loadu_si128((const __m128i *)from));                                  \
        return widen(sizeof(T) == 2 ? _mm_cvtsi64_si128(at_int64_t(from, 0))                       \
                                    : _mm_cvtsi32_si128(at_int32_t(from, 0)));                     \
    }                                                                                              \
    AVX2 static void streamed_copy_##T(const uint8_t *tokens, int64_t count, void *out,            \
                                       int size) {                                                 \
        if (size != 8) {                                                                           \
            avx2_copy_##T(tokens, count, out, size);                                               \
            return;                                                                                \
        }                                                                                          \
        int64_t *to = out, i = 0;                                                                  \
        for (int64_t head = before_a_line(out, 8, count); i < head; i++)                           \
            to[i] = at_##T(tokens, i);                                                             \
        for (; i + 8 <= count; i += 8) {                                                           \
            _mm256_stream_si256((__m256i *)(to + i), four_##T(tokens, i));                         \
            _mm256_stream_si256((__m256i *)(to + i + 4), four_##T(tokens, i + 4));                 \
        }                                                                                          \
        for (; i < count; i++)                                                                     \
            to[i] = at_##T(tokens, i);                                                             \
    }
#define VECTOR_ENTRY(T, U, widen) ENTRY(avx2, streamed, T)

LABEL_LOOPS(avx2, AVX2)
EACH_TYPE(VECTOR)

AVX2 static void streamed_count_up(void *out, int size, int64_t count, int64_t first,
                                   int64_t step) {
    // Four bytes are for segment ids, which stay the same; eight may also count.
    bool streams = size == 8 || (size == 4 && step == 0);
    int64_t i = streams ? before_a_line(out, size, count) : count, at = first + i * step;
    uint8_t *to = out;
    avx2_count_up(out, size, i, first, step);
    __m256i steps = _mm256_set1_epi64x(4 * step);
    __m256i values = size == 8 ? _mm256_setr_epi64x(at, at + step, at + 2 * step, at + 3 * step)
                               : _mm256_set1_epi32((int)first);
    for (int64_t line = 64 / size; i + line <= count; i += line)
        for (int half = 0; half < 2; half++, values = _mm256_add_epi64(values, steps))
            _mm256_stream_si256((__m256i *)(to + i * size) + half, values);
    avx2_count_up(to + i * size, size, count - i, first + i * step, step);
}

static const Loops vector_loops[] = {EACH_TYPE(VECTOR_ENTRY)};
#endif

const Loops *loops_for(int type, bool plain) {
    const Loops *loops = plain_loops;
#if defined(__x86_64__)
    if (!plain && __builtin_cpu_supports("avx2"))
        loops = vector_loops;
#endif
    (void)plain;
    for (size_t i = 0; i < sizeof plain_loops / sizeof *plain_loops; i++)
        if (type == (loops[i].is_signed ? -loops[i].size : loops[i].size))
            return &loops[i];
    return NULL;
}

void loops_finish(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}
