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
static ws_dnnl_interface library;
static char version_text[48];
static atomic_bool is_open;
static char *chosen; /* under the lock */
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

static ws_status load(const char *path, ws_error *error)
{
    if (!path) return ws_fail(error, WS_UNSUPPORTED, "no oneDNN was chosen");
    void *handle = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (!handle) return ws_fail(error, WS_UNSUPPORTED, "cannot open oneDNN: %s", dlerror());

    const version_numbers *(*get_version)(void) = dlsym(handle, "dnnl_version");
    const version_numbers *version = get_version ? get_version() : NULL;
    bool is_usable = version && version->major == 3;
#define FIND(result, name, parameters) is_usable &= (library.name = dlsym(handle, "dnnl_" #name)) != NULL;
    WS_DNNL_FUNCTIONS(FIND)
    if (!is_usable || library.engine_create(&library.engine, WS_DNNL_CPU, 0)) {
        (void)dlclose(handle);
        return ws_fail(error, WS_UNSUPPORTED, "%s is not oneDNN 3 for the CPU", path);
    }
    library.get_max_threads = dlsym(handle, "omp_get_max_threads");
    library.set_num_threads = dlsym(handle, "omp_set_num_threads");
    (void)snprintf(version_text, sizeof version_text, "%d.%d.%d", version->major, version->minor,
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

const ws_dnnl_interface *ws_onednn(void)
{
    return is_open ? &library : NULL;
}

const char *ws_onednn_version(void)
{
    return is_open ? version_text : NULL;
}
