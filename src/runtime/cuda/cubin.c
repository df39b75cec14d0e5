#include "runtime/cuda/cubin.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "kernels/code.h"
#include "runtime/cache.h"

enum { OPTION_COUNT = 4 };

static char *read_entry(const ws_path *entry)
{
    FILE *file = fopen(entry->text, "rbe");
    if (!file) return NULL;
    struct stat info;
    char *image = fstat(fileno(file), &info) ? NULL : malloc((size_t)info.st_size);
    if (image && fread(image, (size_t)info.st_size, 1, file) != 1) {
        free(image);
        image = NULL;
    }
    (void)fclose(file);
    return image;
}

/* A cache that cannot be written only costs the next process some time. */
static void write_entry(const ws_path *cache, const ws_digest *key, const char *image, size_t size)
{
    ws_path workshop, built, entry;
    if (ws_workshop_create(cache->text, &workshop, NULL) != WS_OK) return;
    if (ws_path_join(&built, workshop.text, "kernels.cubin") && ws_write_file(&built, image, size))
        (void)ws_cache_store(cache, key, &built, &entry, NULL);
    ws_workshop_remove(&workshop);
    ws_cache_trim(cache);
}

static void quote_log(ws_nvrtc_program program, ws_outcome *outcome)
{
    ws_outcome reading = {0};
    size_t size = 0;
    char *log = WS_CALL(&reading, nvrtcGetProgramLogSize, program, &size) && size > 1 ? malloc(size) : NULL;
    if (log && WS_CALL(&reading, nvrtcGetProgramLog, program, log))
        outcome->status = ws_fail(&outcome->error, WS_BUILD_FAILED, "NVRTC failed: %s", log);
    free(log);
}

static char *compile(const char *source, const char *const *options, size_t *size, ws_outcome *outcome)
{
    ws_nvrtc_program program = NULL;
    char *image = NULL;
    if (!WS_CALL(outcome, nvrtcCreateProgram, &program, source, "wholestep.cu", 0, NULL, NULL)) return NULL;
    if (!WS_CALL(outcome, nvrtcCompileProgram, program, OPTION_COUNT, options)) quote_log(program, outcome);
    if (WS_CALL(outcome, nvrtcGetCUBINSize, program, size) && !(image = malloc(*size)))
        outcome->status = ws_fail(&outcome->error, WS_BUILD_FAILED, "out of memory while compiling CUDA");
    (void)WS_CALL(outcome, nvrtcGetCUBIN, program, image);
    if (WS_CALL_ANYWAY(outcome, nvrtcDestroyProgram, &program)) return image;
    free(image);
    return NULL;
}

char *ws_cubin_for(const char *source, int architecture, ws_outcome *outcome)
{
    /* Without fused multiplications, a value that two kernels compute is the same in both. */
    ws_code target = ws_code_of("--gpu-architecture=sm_%d", architecture);
    const char *options[OPTION_COUNT] = {target.text, "--std=c++17", "--fmad=false", "--disable-warnings"};
    int version[2] = {0};
    if (!WS_CALL(outcome, nvrtcVersion, &version[0], &version[1])) return NULL;
    ws_sha256 hash = ws_sha256_start();
    ws_sha256_add(&hash, version, sizeof version);
    for (int i = 0; i < OPTION_COUNT; i++)
        ws_sha256_add_string(&hash, options[i]);
    ws_sha256_add_string(&hash, source);
    ws_digest key = ws_sha256_finish(hash);

    ws_path cache, entry;
    bool has_cache = ws_cache_folder(&cache, NULL) == WS_OK;
    char *image = has_cache && ws_cache_find(&cache, &key, &entry) ? read_entry(&entry) : NULL;
    size_t size = 0;
    if (!image && (image = compile(source, options, &size, outcome)) && has_cache)
        write_entry(&cache, &key, image, size);
    return image;
}
