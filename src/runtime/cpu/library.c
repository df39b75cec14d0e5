#define _GNU_SOURCE
#include "runtime/cpu/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/cache.h"
#include "runtime/cpu/compiler.h"

/* A ws_library is dlopen's handle. */

/* OpenMP's idle threads run its code, so it must outlive the last library that brought it in. */
static void pin_openmp(void *handle)
{
    Dl_info owner;
    void *symbol = dlsym(handle, "omp_get_num_threads");
    if (!symbol || !dladdr(symbol, &owner)) return;
    void *runtime = dlopen(owner.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    if (runtime) dlclose(runtime);
}

/* A failure may be the folder's doing: a noexec mount, or another process clearing the cache. */
static ws_status open_library(const ws_path *path, ws_library **library, ws_error *error)
{
    *library = dlopen(path->text, RTLD_NOW | RTLD_LOCAL);
    if (!*library) return ws_fail(error, WS_UNSUPPORTED, "cannot load compiled code: %s", dlerror());
    pin_openmp(*library);
    return WS_OK;
}

static ws_status load_through_cache(const ws_compiler *compiler, const char *source, int pieces,
                                    ws_library **library, ws_error *error)
{
    ws_path cache, entry, workshop, built;
    ws_status status = ws_cache_folder(&cache, error);
    if (status != WS_OK) return status;
    ws_digest key = ws_compiler_key(compiler, source);
    if (ws_cache_find(&cache, &key, &entry) && open_library(&entry, library, error) == WS_OK) return WS_OK;

    status = ws_workshop_create(cache.text, &workshop, error);
    if (status != WS_OK) return status;
    status = ws_compiler_build(compiler, source, pieces, &workshop, &built, error);
    if (status == WS_OK) status = ws_cache_store(&cache, &key, &built, &entry, error);
    if (status == WS_OK) {
        status = open_library(&entry, library, error);
        if (status != WS_OK) (void)unlink(entry.text);
    }
    ws_workshop_remove(&workshop);
    ws_cache_trim(&cache);
    return status;
}

static ws_status load_uncached(const ws_compiler *compiler, const char *source, int pieces,
                               const char *temporary, ws_library **library, ws_error *error)
{
    ws_path workshop, built;
    ws_status status = ws_workshop_create(temporary, &workshop, error);
    if (status != WS_OK) return status;
    status = ws_compiler_build(compiler, source, pieces, &workshop, &built, error);
    if (status == WS_OK) status = open_library(&built, library, error);
    ws_workshop_remove(&workshop);
    return status;
}

ws_status ws_library_load(const char *source, int pieces, ws_library **library, ws_error *error)
{
    *library = NULL;
    ws_compiler compiler;
    ws_status status = ws_compiler_find(&compiler, error);
    if (status == WS_OK) status = load_through_cache(&compiler, source, pieces, library, error);

    const char *const temporary[] = {getenv("TMPDIR"), "/tmp", "/var/tmp"};
    for (size_t i = 0; status == WS_UNSUPPORTED && i < sizeof temporary / sizeof *temporary; i++)
        if (temporary[i]) status = load_uncached(&compiler, source, pieces, temporary[i], library, error);
    return status == WS_UNSUPPORTED ? WS_BUILD_FAILED : status;
}

void *ws_library_symbol(const ws_library *library, const char *name)
{
    return dlsym((void *)library, name);
}

void ws_library_free(ws_library *library)
{
    if (library) dlclose(library);
}
