// The inner loops, for each type of token: once in plain C, and on x86-64 once more for AVX2.
#include <stddef.h>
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
    TOKEN_LOOPS(plain, , T, U)                                                                     \
    static void plain_pairs_##T(const uint8_t *tokens, int64_t count, int64_t *inputs,             \
                                int64_t *targets) {                                                \
        plain_copy_##T(tokens, count, inputs, 8);                                                  \
        plain_copy_##T(tokens + sizeof(T), count, targets, 8);                                     \
    }

#define EACH_TYPE(DO)                                                                              \
    DO(uint8_t, uint8_t, _mm256_cvtepu8_epi64)                                                     \
    DO(uint16_t, uint16_t, _mm256_cvtepu16_epi64)                                                  \
    DO(uint32_t, uint32_t, _mm256_cvtepu32_epi64)                                                  \
    DO(uint64_t, uint64_t, _mm256_castsi128_si256)                                                 \
    DO(int8_t, uint8_t, _mm256_cvtepi8_epi64)                                                      \
    DO(int16_t, uint16_t, _mm256_cvtepi16_epi64)                                                   \
    DO(int32_t, uint32_t, _mm256_cvtepi32_epi64)                                                   \
    DO(int64_t, uint64_t, _mm256_castsi128_si256)

#define ENTRY(kind, T)                                                                             \
    {sizeof(T),       (T) - 1 < 1,      load_##T,        kind##_largest_##T, kind##_find_##T,      \
     kind##_copy_##T, kind##_pairs_##T, kind##_count_up, kind##_flags},
#define PLAIN_ENTRY(T, U, widen) ENTRY(plain, T)

LABEL_LOOPS(plain, )
EACH_TYPE(PLAIN)
static const Loops plain_loops[] = {EACH_TYPE(PLAIN_ENTRY)};

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,prfchw")))
#define PREFETCH_BYTES 2048

// Writing is the limit. A core has separate queues for ordinary stores and for those that go
// around the cache, so inputs take one and targets the other: half again as fast as either alone.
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
    AVX2 static void avx2_pairs_##T(const uint8_t *tokens, int64_t count, int64_t *inputs,         \
                                    int64_t *targets) {                                            \
        int64_t i = 0;                                                                             \
        for (; i < count && (uintptr_t)(targets + i) % 64; i++)                                    \
            inputs[i] = at_##T(tokens, i), targets[i] = at_##T(tokens, i + 1);                     \
        for (; i + 8 <= count; i += 8) {                                                           \
            __builtin_prefetch((const void *)((uintptr_t)(inputs + i) + PREFETCH_BYTES), 1);       \
            _mm256_storeu_si256((__m256i *)(inputs + i), four_##T(tokens, i));                     \
            _mm256_storeu_si256((__m256i *)(inputs + i + 4), four_##T(tokens, i + 4));             \
            _mm256_stream_si256((__m256i *)(targets + i), four_##T(tokens, i + 1));                \
            _mm256_stream_si256((__m256i *)(targets + i + 4), four_##T(tokens, i + 5));            \
        }                                                                                          \
        for (; i < count; i++)                                                                     \
            inputs[i] = at_##T(tokens, i), targets[i] = at_##T(tokens, i + 1);                     \
    }
#define VECTOR_ENTRY(T, U, widen) ENTRY(avx2, T)

LABEL_LOOPS(avx2, AVX2)
EACH_TYPE(VECTOR)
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
