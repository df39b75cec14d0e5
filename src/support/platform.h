/* All that differs between operating systems. platform/ has a file for Linux and one for macOS. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <time.h>

#include "support/text.h"

/* Apple's compiler has no OpenMP library, so generated code finds its functions in the one that torch loaded.
 */
#ifdef __APPLE__
#define WS_OPENMP_FLAG "-Wp,-fopenmp"
#define WS_LIBRARY_FLAGS "-shared", "-Wl,-undefined,dynamic_lookup"
#else
#define WS_OPENMP_FLAG "-fopenmp"
#define WS_LIBRARY_FLAGS "-shared"
#endif

/* The machine. */

int ws_processors(void);                  /* that this process may use; at least 1 */
int64_t ws_core_cache_bytes(void);        /* of the largest cache that a core has to itself; 0 if unknown */
void ws_describe_processor(ws_text *out); /* its model and instructions; nothing if unknown */

/* Files. */

struct timespec ws_modified(const struct stat *info);
/* Whether an access list may let others write there, beyond what the mode's bits say of the group. */
bool ws_is_opened_by_access_list(const char *path, const struct stat *info);
/* Whether an object file or a library is as long as its own header says. */
bool ws_is_whole_object(const char *path);
/* These two give -1 and set errno if they fail. The file has no name, and no child inherits it. */
int ws_open_unnamed_file(void);
int ws_exchange_paths(const char *first, const char *second);

/* The process. */

char **ws_environment(void);
void ws_trim_heap(void); /* gives the allocator's free pages back */

typedef struct {
    uintptr_t start, end;
    bool is_code, is_private;
    const char *path;
} ws_mapping;

/* Visits each range of memory that maps a file, until `visit` gives false. */
void ws_visit_mappings(bool (*visit)(const ws_mapping *mapping, void *context), void *context);
