/* Runs a trial's graph through the CUDA back end and the doubles. A failure ends the test. */
#ifndef WS_TESTS_GPU_TRIAL_H
#define WS_TESTS_GPU_TRIAL_H

#include "doubles/doubles.h"
#include "runtime/cuda/program.h"
#include "trial.h"

enum { GPU_TRIAL_SLOTS = 1024 };

/* Start it zeroed but for the trial and any settings. Device memory stays where it is between runs. */
typedef struct {
    trial test;
    ws_gpu_settings settings;
    bool on_host[GPU_TRIAL_SLOTS];
    bool restless;   /* every tensor moves before each run */
    bool misaligned; /* every tensor starts one element into its allocation */
    bool may_fail;   /* the reference then takes over, from what is left if nothing should have been lost */

    ws_gpu_program *program;
    ws_status status; /* of the latest run */
    void *memories[GPU_TRIAL_SLOTS], *workspace;
    int64_t workspace_bytes;
} gpu_trial;

ws_status gpu_trial_try_compiling(gpu_trial *gpu);
const ws_gpu_report *gpu_trial_compile(gpu_trial *gpu);
/* Runs it on new values, and says whether that agreed with the reference. */
bool gpu_trial_agrees(gpu_trial *gpu);
/* Compiles it, and checks one run that launches kernel by kernel and one that launches graphs. */
const ws_gpu_report *gpu_trial_check(gpu_trial *gpu);
void gpu_trial_free(gpu_trial *gpu);

#endif
