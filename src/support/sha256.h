/* SHA-256 (FIPS 180-4), which names cache entries and detects damage to them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t state[8];
    uint64_t length;
    uint8_t block[64];
} ws_sha256;

typedef struct {
    char hex[65]; /* lower case, NUL-terminated */
} ws_digest;

ws_sha256 ws_sha256_start(void);
void ws_sha256_add(ws_sha256 *hash, const void *data, size_t size);
/* Includes the terminator, so that a list of strings has only one reading. */
void ws_sha256_add_string(ws_sha256 *hash, const char *string);
ws_digest ws_sha256_finish(ws_sha256 hash);
