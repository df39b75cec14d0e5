/* Temporary folders and small files for tests. A failure ends the current test. */
#ifndef WS_TESTS_SCRATCH_H
#define WS_TESTS_SCRATCH_H

#include "support/folder.h"

ws_path scratch_folder(void); /* remove it with ws_workshop_remove */
ws_path scratch_path(const ws_path *folder, const char *name);
ws_path scratch_file(const ws_path *folder, const char *name, const char *text);
int scratch_count(const ws_path *folder); /* the items directly inside it */

#endif
