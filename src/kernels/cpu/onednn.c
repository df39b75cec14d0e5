#include "kernels/cpu/onednn.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The start of dnnl_version_t. */
typedef struct {
    int major, minor, patch;
} version_numbers;

/* Written once, under the lock, before `is_open` is set. */
static struct {
    ws_onednn unconfined;
    int (*get_max_threads)(void); /* NULL if oneDNN was built without OpenMP */
    void (*set_num_threads)(int);
    char version[48];
} library;
static atomic_bool is_open;
static char *chosen; /* under the lock */
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

/* Outside an active parallel region oneDNN would start one of its own. The setting is per thread. */
static int confined_sgemm(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k, float alpha,
                          const float *a, int64_t lda, const float *b, int64_t ldb, float beta, float *c,
                          int64_t ldc)
{
    int threads = library.get_max_threads && library.set_num_threads ? library.get_max_threads() : 1;
    if (threads > 1) library.set_num_threads(1);
    int status =
        library.unconfined.sgemm(transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    if (threads > 1) library.set_num_threads(threads);
    return status;
}

static ws_status load(const char *path, ws_error *error)
{
    if (!path) return ws_fail(error, WS_UNSUPPORTED, "no oneDNN was chosen");
    void *handle = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (!handle) return ws_fail(error, WS_UNSUPPORTED, "cannot open oneDNN: %s", dlerror());

    const version_numbers *(*get_version)(void) = dlsym(handle, "dnnl_version");
    const version_numbers *version = get_version ? get_version() : NULL;
    library.unconfined.sgemm = dlsym(handle, "dnnl_sgemm");
    if (!version || version->major != 3 || !library.unconfined.sgemm) {
        (void)dlclose(handle);
        return ws_fail(error, WS_UNSUPPORTED, "%s is not oneDNN 3", path);
    }
    library.get_max_threads = dlsym(handle, "omp_get_max_threads");
    library.set_num_threads = dlsym(handle, "omp_set_num_threads");
    (void)snprintf(library.version, sizeof library.version, "%d.%d.%d", version->major, version->minor,
                   version->patch);
    is_open = true;
    return WS_OK;
}

ws_status ws_onednn_open(const char *path, ws_error *error)
{
    pthread_mutex_lock(&opening);
    ws_status status = is_open ? WS_OK : load(path ? path : chosen, error);
    pthread_mutex_unlock(&opening);
    return status;
}

bool ws_onednn_choose(const char *path)
{
    pthread_mutex_lock(&opening);
    free(chosen);
    bool kept = (chosen = strdup(path)) != NULL;
    pthread_mutex_unlock(&opening);
    return kept;
}

const ws_onednn *ws_onednn_table(void)
{
    static const ws_onednn table = {.sgemm = confined_sgemm};
    return is_open ? &table : NULL;
}

const char *ws_onednn_version(void)
{
    return is_open ? library.version : NULL;
}
