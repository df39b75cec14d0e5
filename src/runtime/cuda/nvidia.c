#include "runtime/cuda/nvidia.h"

#include <dlfcn.h>
#include <string.h>

struct ws_nvidia ws_nvidia;

ws_status ws_nvidia_open(const char *const names[WS_NVIDIA_LIBRARIES], ws_error *error)
{
#define ROW(library, name, parameters) {WS_##library, #name, offsetof(struct ws_nvidia, name)},
    static const struct {
        ws_nvidia_library library;
        const char *symbol;
        size_t offset;
    } rows[] = {WS_NVIDIA_FUNCTIONS(ROW)};
    void *libraries[WS_NVIDIA_LIBRARIES];
    /* They are never closed: PyTorch uses them too, and they start threads. */
    for (int i = 0; i < WS_NVIDIA_LIBRARIES; i++)
        if (!(libraries[i] = dlopen(names[i], RTLD_NOW | RTLD_LOCAL)))
            return ws_fail(error, WS_UNSUPPORTED, "%s", dlerror());
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        void *function = dlsym(libraries[rows[i].library], rows[i].symbol);
        if (!function)
            return ws_fail(error, WS_UNSUPPORTED, "%s has no %s", names[rows[i].library], rows[i].symbol);
        memcpy((char *)&ws_nvidia + rows[i].offset, (const void *)&function, sizeof function);
    }
    return WS_OK;
}

bool ws_nvidia_note(ws_outcome *outcome, const char *function, unsigned status)
{
    if (!status || outcome->status) return !outcome->status;
    bool of_blas = !strncmp(function, "cublas", strlen("cublas")), of_driver = !of_blas && *function == 'c';
    bool exhausted = of_blas ? status == WS_CUBLAS_STATUS_ALLOC_FAILED
                             : of_driver && status == WS_CUDA_ERROR_OUT_OF_MEMORY;
    const char *name = NULL;
    if (!of_driver || ws_nvidia.cuGetErrorName(status, &name)) name = "an error";
    outcome->status = ws_fail(&outcome->error, exhausted ? WS_NO_MEMORY : WS_UNSUPPORTED,
                              "%s gave %s (status %u)", function, name, status);
    return false;
}
