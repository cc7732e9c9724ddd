// CRC-32C, with the processor's instruction where it has one.
#include <string.h>

#include "core.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define LANE_BYTES 1024

static uint32_t tables[8][256];
// What `LANE_BYTES` of zeros make of each byte of a sum.
static uint32_t shifts[4][256];

static uint32_t by_tables(uint32_t sum, const uint8_t *data, int64_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint32_t next = 0;
        for (int i = 0; i < 8; i++)
            next ^= tables[7 - i][data[i] ^ (i < 4 ? (uint8_t)(sum >> 8 * i) : 0)];
        sum = next;
    }
    for (; size > 0; data++, size--)
        sum = (sum >> 8) ^ tables[0][(uint8_t)sum ^ *data];
    return sum;
}

void sums_prepare(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t sum = byte;
        for (int table = 0; table < 8; table++) {
            for (int bit = 0; bit < 8; bit++)
                sum = (sum >> 1) ^ (sum & 1 ? 0x82F63B78u : 0);
            tables[table][byte] = sum;
        }
    }
    static const uint8_t zeros[LANE_BYTES];
    for (int nth = 0; nth < 4; nth++)
        for (uint32_t byte = 0; byte < 256; byte++)
            shifts[nth][byte] = by_tables(byte << 8 * nth, zeros, LANE_BYTES);
}

#if defined(__x86_64__)
__attribute__((target("sse4.2"))) static uint32_t by_instruction(const uint8_t *data,
                                                                 int64_t size) {
    uint64_t sum = UINT32_MAX, word;
    // Each step waits for the one before, so four parts are summed side by side and then joined.
    for (; size >= 4 * LANE_BYTES; data += 4 * LANE_BYTES, size -= 4 * LANE_BYTES) {
        uint64_t lanes[4] = {sum};
        // The parts are too short for the processor to prefetch by itself.
        for (int at = 128; at < LANE_BYTES; at += 64)
            for (int lane = 0; lane < 4; lane++)
                __builtin_prefetch(data + lane * LANE_BYTES + at, 0, 2);
        for (int at = 0; at < LANE_BYTES; at += 8)
            for (int lane = 0; lane < 4; lane++) {
                memcpy(&word, data + lane * LANE_BYTES + at, 8);
                lanes[lane] = _mm_crc32_u64(lanes[lane], word);
            }
        sum = lanes[0];
        for (int lane = 1; lane < 4; lane++)
            sum = lanes[lane] ^ shifts[0][sum & 255] ^ shifts[1][sum >> 8 & 255] ^
                  shifts[2][sum >> 16 & 255] ^ shifts[3][sum >> 24];
    }
    for (; size >= 8; data += 8, size -= 8) {
        memcpy(&word, data, 8);
        sum = _mm_crc32_u64(sum, word);
    }
    return by_tables((uint32_t)sum, data, size);
}
#endif

uint32_t crc32c(const uint8_t *data, int64_t size, bool plain) {
#if defined(__x86_64__)
    if (!plain && __builtin_cpu_supports("sse4.2"))
        return ~by_instruction(data, size);
#endif
    (void)plain;
    return ~by_tables(UINT32_MAX, data, size);
}
