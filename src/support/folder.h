/* Folders that only this user can write: the only places that code is built in or loaded from.
 * Functions that return WS_UNSUPPORTED mean "not here": the caller may try another folder. */
#pragma once

#include <stdbool.h>
#include <time.h>

#include "support/status.h"

typedef struct {
    char text[4096];
} ws_path;

/* Returns false if the result does not fit. */
bool ws_path_join(ws_path *path, const char *folder, const char *name);
bool ws_write_file(const ws_path *path, const void *bytes, size_t size);

/* Creates the folder and its parents if need be, and gives its real path. It must belong to this user, and
 * nobody else may be able to write in it or to replace it. */
ws_status ws_folder_private(const char *wanted, ws_path *folder, ws_error *error);

/* A workshop is a new private folder for one build, inside `parent`. */
ws_status ws_workshop_create(const char *parent, ws_path *workshop, ws_error *error);
void ws_workshop_remove(const ws_path *workshop);
/* Removes this user's workshops that have not changed for `age` seconds: killed processes leave them. */
void ws_workshop_sweep(const char *parent, time_t age);
