#define _GNU_SOURCE
#include "support/platform.h"

#ifdef __linux__
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/xattr.h>
#include <unistd.h>

int ws_processors(void)
{
    cpu_set_t allowed;
    long count =
        sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    return count > 1 ? (int)count : 1;
}

int64_t ws_core_cache_bytes(void)
{
    long bytes = 0;
#ifdef __GLIBC__
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return bytes > 0 ? bytes : 0;
}

void ws_describe_processor(ws_text *out)
{
    static const char *const fields[] = {"vendor_id", "cpu family", "model", "flags",
                                         "Features",  "CPU ",       "cpu\t", "isa"};
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file) return;
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, file) > 1) /* a blank line ends the first processor */
        for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
            if (strncmp(line, fields[i], strlen(fields[i])) == 0) ws_print(out, "%s", line);
    free(line);
    (void)fclose(file);
}

struct timespec ws_modified(const struct stat *info)
{
    return info->st_mtim;
}

/* With an access list, the group's bits stand for everyone whom it names. */
bool ws_is_opened_by_access_list(const char *path, const struct stat *info)
{
    return info->st_mode & S_IWGRP && getxattr(path, "system.posix_acl_access", NULL, 0) >= 0;
}

/* The section table comes last. */
bool ws_is_whole_object(const char *path)
{
    FILE *file = fopen(path, "rbe");
    if (!file) return false;
    ElfW(Ehdr) header;
    struct stat info;
    bool whole = fread(&header, sizeof header, 1, file) == 1 &&
                 memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 && fstat(fileno(file), &info) == 0 &&
                 header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize <= (uint64_t)info.st_size;
    (void)fclose(file);
    return whole;
}

/* It is in memory, so a full disk does not matter. */
int ws_open_unnamed_file(void)
{
    return memfd_create("wholestep", MFD_CLOEXEC);
}

int ws_exchange_paths(const char *first, const char *second)
{
    return renameat2(AT_FDCWD, first, AT_FDCWD, second, RENAME_EXCHANGE);
}

char **ws_environment(void)
{
    return environ;
}

void ws_trim_heap(void)
{
#ifdef __GLIBC__
    (void)malloc_trim(0);
#endif
}

/* A line is "start-end rwxp offset device inode path". */
void ws_visit_mappings(bool (*visit)(const ws_mapping *mapping, void *context), void *context)
{
    FILE *file = fopen("/proc/self/maps", "re");
    if (!file) return;
    char *line = NULL;
    size_t capacity = 0;
    for (bool goes_on = true; goes_on && getline(&line, &capacity, file) > 0;) {
        char *rest = NULL, *path = strchr(line, '/');
        if (!path) continue;
        path[strcspn(path, "\n")] = '\0';
        ws_mapping mapping = {.start = strtoull(line, &rest, 16), .path = path};
        mapping.end = strtoull(rest + 1, &rest, 16);
        mapping.is_code = rest[3] == 'x';
        mapping.is_private = rest[4] == 'p';
        goes_on = visit(&mapping, context);
    }
    free(line);
    (void)fclose(file);
}

#endif
