#define _GNU_SOURCE
#include "runtime/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/platform.h"

#include "support/array.h"

#define ENTRY_SUFFIX ".so"

enum {
    DIGEST_LENGTH = sizeof(ws_digest) - 1,
    DEFAULT_LIMIT_MB = 512,
    ABANDONED_SECONDS = 3600, /* longer than any live build */
};

typedef struct {
    ws_digest key;
    uint64_t bytes;
    struct timespec used;
} entry_info;

typedef WS_ARRAY(entry_info) entry_list;

static const char *setting(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static uint64_t limit_bytes(void)
{
    const char *text = setting("WHOLESTEP_CACHE_MB");
    char *end = NULL;
    double megabytes = text ? strtod(text, &end) : 0;
    if (!text || *end || !(megabytes >= 0 && megabytes < 1e12)) megabytes = DEFAULT_LIMIT_MB;
    return (uint64_t)(megabytes * 1e6);
}

ws_status ws_cache_folder(ws_path *folder, ws_error *error)
{
    const char *chosen = setting("WHOLESTEP_CACHE_DIR");
    if (chosen) return ws_folder_private(chosen, folder, error);

    const char *xdg = setting("XDG_CACHE_HOME"), *home = setting("HOME");
    ws_path usual;
    bool named = xdg && *xdg == '/' ? ws_path_join(&usual, xdg, "wholestep")
                                    : home && ws_path_join(&usual, home, ".cache/wholestep");
    if (!named) return ws_fail(error, WS_UNSUPPORTED, "there is no home folder: set WHOLESTEP_CACHE_DIR");
    return ws_folder_private(usual.text, folder, error);
}

static bool entry_path(const ws_path *folder, const ws_digest *key, ws_path *entry)
{
    char name[DIGEST_LENGTH + sizeof ENTRY_SUFFIX];
    (void)snprintf(name, sizeof name, "%s" ENTRY_SUFFIX, key->hex);
    return ws_path_join(entry, folder->text, name);
}

/* Digests the key and the next `size` bytes of `file`. */
static bool compute_seal(FILE *file, off_t size, const ws_digest *key, ws_digest *seal)
{
    ws_sha256 hash = ws_sha256_start();
    ws_sha256_add_string(&hash, key->hex);
    char chunk[4096];
    while (size > 0) {
        size_t wanted = size < (off_t)sizeof chunk ? (size_t)size : sizeof chunk;
        if (fread(chunk, 1, wanted, file) != wanted) return false;
        ws_sha256_add(&hash, chunk, wanted);
        size -= (off_t)wanted;
    }
    *seal = ws_sha256_finish(hash);
    return true;
}

static bool is_private_file(const struct stat *info)
{
    return S_ISREG(info->st_mode) && info->st_uid == geteuid() && !(info->st_mode & (S_IWGRP | S_IWOTH));
}

bool ws_cache_find(const ws_path *folder, const ws_digest *key, ws_path *entry)
{
    struct stat info;
    if (!entry_path(folder, key, entry) || lstat(entry->text, &info) != 0 || !is_private_file(&info))
        return false;
    FILE *file = fopen(entry->text, "rbe");
    if (!file) return false;
    ws_digest computed, stored;
    bool intact = compute_seal(file, info.st_size - DIGEST_LENGTH, key, &computed) &&
                  fread(stored.hex, 1, DIGEST_LENGTH, file) == DIGEST_LENGTH &&
                  memcmp(stored.hex, computed.hex, DIGEST_LENGTH) == 0;
    if (intact) (void)futimens(fileno(file), NULL); /* a read-only cache still serves */
    (void)fclose(file);
    return intact;
}

/* No fsync: an entry that a power cut leaves incomplete fails its seal and is rebuilt. */
static bool append_seal(const ws_path *path, const ws_digest *key)
{
    FILE *file = fopen(path->text, "r+be");
    if (!file) return false;
    struct stat info;
    ws_digest seal;
    bool sealed = fchmod(fileno(file), S_IRUSR | S_IWUSR) == 0 && fstat(fileno(file), &info) == 0 &&
                  compute_seal(file, info.st_size, key, &seal) && fseek(file, 0, SEEK_END) == 0 &&
                  fputs(seal.hex, file) >= 0;
    return fclose(file) == 0 && sealed;
}

ws_status ws_cache_store(const ws_path *folder, const ws_digest *key, const ws_path *file, ws_path *entry,
                         ws_error *error)
{
    if (entry_path(folder, key, entry) && append_seal(file, key) && rename(file->text, entry->text) == 0)
        return WS_OK;
    return ws_fail(error, WS_UNSUPPORTED, "cannot write in %s: %s", folder->text, strerror(errno));
}

static bool is_entry_name(const char *name)
{
    return strspn(name, "0123456789abcdef") == DIGEST_LENGTH &&
           strcmp(name + DIGEST_LENGTH, ENTRY_SUFFIX) == 0;
}

/* The caller frees `entries`, whatever the status. */
static ws_status list_entries(const ws_path *folder, entry_list *entries, ws_error *error)
{
    DIR *listing = opendir(folder->text);
    if (!listing) return ws_fail(error, WS_UNSUPPORTED, "cannot read %s: %s", folder->text, strerror(errno));
    ws_status status = WS_OK;
    for (const struct dirent *item; status == WS_OK && (item = readdir(listing));) {
        ws_path path;
        struct stat info;
        if (!is_entry_name(item->d_name) || !ws_path_join(&path, folder->text, item->d_name) ||
            lstat(path.text, &info) != 0)
            continue;
        entry_info entry = {.bytes = (uint64_t)info.st_size, .used = ws_modified(&info)};
        memcpy(entry.key.hex, item->d_name, DIGEST_LENGTH);
        if (!WS_PUSH(*entries, entry)) status = ws_fail(error, WS_NO_MEMORY, "out of memory");
    }
    closedir(listing);
    return status;
}

ws_status ws_cache_measure(const ws_path *folder, ws_cache_usage *usage, ws_error *error)
{
    entry_list entries = {0};
    ws_status status = list_entries(folder, &entries, error);
    *usage = (ws_cache_usage){.entries = entries.count, .limit_bytes = limit_bytes()};
    for (size_t i = 0; i < entries.count; i++)
        usage->bytes += entries.items[i].bytes;
    free(entries.items);
    return status;
}

static int newest_first(const void *left, const void *right)
{
    const struct timespec *a = &((const entry_info *)left)->used, *b = &((const entry_info *)right)->used;
    if (a->tv_sec != b->tv_sec) return a->tv_sec > b->tv_sec ? -1 : 1;
    return (a->tv_nsec < b->tv_nsec) - (a->tv_nsec > b->tv_nsec);
}

/* Keeps the most recently used entries that total less than `limit` bytes. */
static ws_status shrink(const ws_path *folder, uint64_t limit, ws_error *error)
{
    ws_workshop_sweep(folder->text, ABANDONED_SECONDS);
    entry_list entries = {0};
    ws_status status = list_entries(folder, &entries, error);
    if (entries.count) qsort(entries.items, entries.count, sizeof *entries.items, newest_first);
    uint64_t total = 0;
    for (size_t i = 0; i < entries.count; i++) {
        ws_path path;
        total += entries.items[i].bytes;
        if (total < limit || !entry_path(folder, &entries.items[i].key, &path)) continue;
        if (unlink(path.text) != 0 && errno != ENOENT)
            status = ws_fail(error, WS_UNSUPPORTED, "cannot remove %s: %s", path.text, strerror(errno));
    }
    free(entries.items);
    return status;
}

ws_status ws_cache_clear(const ws_path *folder, ws_error *error)
{
    return shrink(folder, 0, error);
}

void ws_cache_trim(const ws_path *folder)
{
    (void)shrink(folder, limit_bytes(), NULL);
}
