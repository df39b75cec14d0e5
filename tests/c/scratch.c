#include "scratch.h"

#include <CUnit/CUnit.h>
#include <dirent.h>
#include <stdio.h>

ws_path scratch_folder(void)
{
    ws_path folder;
    CU_ASSERT_EQUAL_FATAL(ws_workshop_create("/tmp", &folder, NULL), WS_OK);
    return folder;
}

ws_path scratch_path(const ws_path *folder, const char *name)
{
    ws_path path;
    CU_ASSERT_FATAL(ws_path_join(&path, folder->text, name));
    return path;
}

ws_path scratch_file(const ws_path *folder, const char *name, const char *text)
{
    ws_path path = scratch_path(folder, name);
    FILE *file = fopen(path.text, "w");
    CU_ASSERT_PTR_NOT_NULL_FATAL(file);
    CU_ASSERT(file && fputs(text, file) >= 0);
    CU_ASSERT(file && fclose(file) == 0);
    return path;
}

int scratch_count(const ws_path *folder)
{
    DIR *listing = opendir(folder->text);
    CU_ASSERT_PTR_NOT_NULL_FATAL(listing);
    if (!listing) return -1;
    int count = 0;
    while (readdir(listing))
        count++;
    closedir(listing);
    return count - 2; /* "." and ".." */
}
