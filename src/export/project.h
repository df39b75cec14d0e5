/* Writes a saved step as a C project that needs nothing of wholestep's. Its fixed parts are in project/. */
#pragma once

#include "export/saved.h"
#include "passes/schedule/schedule.h"

typedef struct {
    ws_text header, source, example, build; /* NAME.h, NAME.c, example.c and CMakeLists.txt */
} ws_project;

/* `name` starts each public identifier. Start the project zeroed, and free it either way. */
ws_status ws_project_write(const ws_saved *saved, const ws_target *target, const char *name,
                           ws_project *project, ws_error *error);
void ws_project_free(ws_project *project);
