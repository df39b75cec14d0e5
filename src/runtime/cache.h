/* The on-disk cache of compiled libraries, shared without locks by all of a user's processes.
 *
 * It lives in $WHOLESTEP_CACHE_DIR, else $XDG_CACHE_HOME/wholestep, else ~/.cache/wholestep, and holds at
 * most $WHOLESTEP_CACHE_MB megabytes (512 by default); the least recently used entries go first.
 * An entry, KEY.so, appears by rename and ends with a digest of its key and contents, because loading a
 * truncated library would crash. Files with other names are never counted or removed.
 * WS_UNSUPPORTED means that the cache is unusable, and the message says why. */
#pragma once

#include "support/folder.h"
#include "support/sha256.h"

typedef struct {
    uint64_t entries, bytes, limit_bytes;
} ws_cache_usage;

/* Creates the folder if need be. The other functions take what this one gives. */
ws_status ws_cache_folder(ws_path *folder, ws_error *error);
ws_status ws_cache_measure(const ws_path *folder, ws_cache_usage *usage, ws_error *error);
ws_status ws_cache_clear(const ws_path *folder, ws_error *error);

/* Returns whether an intact entry exists, and marks it as used. */
bool ws_cache_find(const ws_path *folder, const ws_digest *key, ws_path *entry);
/* Moves `file`, which is on the same file system, into the cache. */
ws_status ws_cache_store(const ws_path *folder, const ws_digest *key, const ws_path *file, ws_path *entry,
                         ws_error *error);
/* Brings the cache back under its limit. Libraries that are already loaded stay valid. */
void ws_cache_trim(const ws_path *folder);
