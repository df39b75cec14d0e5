/* Passes every call to the real NVRTC, which needs no GPU, and also compiles each program for a second
 * architecture. The image starts with the source, for the driver's double to run. */
#include <dlfcn.h>
#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>

#include "doubles.h"

enum { MOST_OPTIONS = 16 };

struct _nvrtcProgram {
    nvrtcProgram real, other;
    char *source;
};

/* NVRTC opens this by its soname, and the wheel's folder is not on the loader's path. */
__attribute__((constructor)) static void load_builtins(void)
{
    REQUIRE(dlopen(BUILTINS, RTLD_NOW | RTLD_LOCAL));
}

static void *real_function(const char *name)
{
    void *library = dlopen(REAL_NVRTC, RTLD_NOW | RTLD_LOCAL);
    REQUIRE(library);
    return dlsym(library, name);
}

#define REAL(function) ((__typeof__(&(function)))real_function(#function))
#define NVRTC_MAY_FAIL MAY_FAIL(NVRTC_ERROR_OUT_OF_MEMORY, NVRTC_ERROR_INTERNAL_ERROR)

nvrtcResult nvrtcVersion(int *major, int *minor)
{
    NVRTC_MAY_FAIL;
    return REAL(nvrtcVersion)(major, minor);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *prog, const char *src, const char *name, int numHeaders,
                               const char *const *headers, const char *const *includeNames)
{
    NVRTC_MAY_FAIL;
    nvrtcProgram made = *prog = malloc(sizeof *made);
    REQUIRE(made && (made->source = strdup(src)));
    REQUIRE(!REAL(nvrtcCreateProgram)(&made->other, src, name, numHeaders, headers, includeNames));
    return REAL(nvrtcCreateProgram)(&made->real, src, name, numHeaders, headers, includeNames);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char *const *options)
{
    NVRTC_MAY_FAIL;
    REQUIRE(numOptions <= MOST_OPTIONS);
    const char *changed[MOST_OPTIONS] = {0};
    for (int i = 0; i < numOptions; i++)
        changed[i] = strcmp(options[i], "--gpu-architecture=sm_80") ? options[i] : "--gpu-architecture=sm_90";
    REQUIRE(memcmp((const void *)changed, (const void *)options, (size_t)numOptions * sizeof *options) != 0);
    doubles_compiles++;
    nvrtcResult status = REAL(nvrtcCompileProgram)(prog->real, numOptions, options);
    REQUIRE(status || !REAL(nvrtcCompileProgram)(prog->other, numOptions, changed));
    return status;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t *logSizeRet)
{
    return REAL(nvrtcGetProgramLogSize)(prog->real, logSizeRet);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char *log)
{
    return REAL(nvrtcGetProgramLog)(prog->real, log);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t *cubinSizeRet)
{
    NVRTC_MAY_FAIL;
    nvrtcResult status = REAL(nvrtcGetCUBINSize)(prog->real, cubinSizeRet);
    REQUIRE(status || *cubinSizeRet);
    *cubinSizeRet += strlen(DOUBLES_IMAGE) + strlen(prog->source) + 1;
    return status;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char *cubin)
{
    NVRTC_MAY_FAIL;
    return REAL(nvrtcGetCUBIN)(prog->real, stpcpy(stpcpy(cubin, DOUBLES_IMAGE), prog->source) + 1);
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *prog)
{
    REQUIRE(!REAL(nvrtcDestroyProgram)(&(*prog)->real) && !REAL(nvrtcDestroyProgram)(&(*prog)->other));
    free((*prog)->source);
    free(*prog);
    *prog = NULL;
    NVRTC_MAY_FAIL;
    return NVRTC_SUCCESS;
}
