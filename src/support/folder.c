#define _GNU_SOURCE
#include "support/folder.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/platform.h"

#define WORKSHOP_PREFIX "wholestep-build-"
#define WORKSHOP_TEMPLATE WORKSHOP_PREFIX "XXXXXX"

_Static_assert(sizeof(ws_path) >= PATH_MAX, "realpath writes up to PATH_MAX bytes");

static ws_status unusable(const char *path, ws_error *error)
{
    return ws_fail(error, WS_UNSUPPORTED, "cannot use %s: %s", path, strerror(errno));
}

bool ws_path_join(ws_path *path, const char *folder, const char *name)
{
    if ((size_t)snprintf(path->text, sizeof path->text, "%s/%s", folder, name) < sizeof path->text)
        return true;
    errno = ENAMETOOLONG;
    return false;
}

bool ws_write_file(const ws_path *path, const void *bytes, size_t size)
{
    FILE *file = fopen(path->text, "wbe");
    if (!file) return false;
    bool written = fwrite(bytes, 1, size, file) == size;
    return fclose(file) == 0 && written;
}

/* Many systems give each user a group of their own, and a umask that lets that group write. */
static bool is_own_group(gid_t id)
{
    char user_text[1024], group_text[1024];
    struct passwd user, *found_user = NULL;
    struct group group, *found_group = NULL;
    (void)getpwuid_r(geteuid(), &user, user_text, sizeof user_text, &found_user);
    (void)getgrgid_r(id, &group, group_text, sizeof group_text, &found_group);
    if (!found_user || !found_group || user.pw_gid != id || strcmp(user.pw_name, group.gr_name) != 0)
        return false;
    for (char **member = group.gr_mem; *member; member++)
        if (strcmp(*member, user.pw_name) != 0) return false;
    return id != 0; /* containers put their ordinary users in group 0 */
}

static bool others_can_write(const char *path, const struct stat *info)
{
    return info->st_mode & S_IWOTH || (info->st_mode & S_IWGRP && !is_own_group(info->st_gid)) ||
           ws_is_opened_by_access_list(path, info);
}

/* Resolves `wanted`, and checks that nobody else can swap a folder along the way. A sticky folder such as
 * /tmp passes, since others cannot rename what is ours in it. */
static ws_status resolve_trusted(const char *wanted, ws_path *real, ws_error *error)
{
    struct stat root, info;
    if (!realpath(wanted, real->text) || stat("/", &root) != 0) return unusable(wanted, error);
    ws_path ancestor = *real;
    for (char *slash; (slash = strrchr(ancestor.text, '/')); *slash = '\0') {
        if (lstat(ancestor.text, &info) != 0) return unusable(ancestor.text, error);
        /* In a user namespace the administrator's files do not have owner 0. */
        bool trusted_owner = info.st_uid == geteuid() || info.st_uid == 0 || info.st_uid == root.st_uid;
        bool shared = !(info.st_mode & S_ISVTX) && others_can_write(ancestor.text, &info);
        if (!trusted_owner || shared)
            return ws_fail(error, WS_UNSUPPORTED, "other users can write in %s", ancestor.text);
    }
    return WS_OK;
}

ws_status ws_folder_private(const char *wanted, ws_path *folder, ws_error *error)
{
    ws_path partial;
    if (!ws_path_join(&partial, wanted, "")) return unusable(wanted, error);
    for (char *slash = partial.text; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (access(partial.text, F_OK) != 0 && mkdir(partial.text, S_IRWXU) != 0 && errno != EEXIST)
            return unusable(partial.text, error);
    }
    ws_status status = resolve_trusted(wanted, folder, error);
    if (status != WS_OK) return status;

    struct stat info;
    if (stat(folder->text, &info) != 0) return unusable(folder->text, error);
    if (!S_ISDIR(info.st_mode)) return ws_fail(error, WS_UNSUPPORTED, "%s is not a folder", folder->text);
    if (info.st_uid != geteuid() || others_can_write(folder->text, &info))
        return ws_fail(error, WS_UNSUPPORTED, "other users can write in %s", folder->text);
    return WS_OK;
}

ws_status ws_workshop_create(const char *parent, ws_path *workshop, ws_error *error)
{
    ws_path real;
    ws_status status = resolve_trusted(parent, &real, error);
    if (status != WS_OK) return status;
    if (!ws_path_join(workshop, real.text, WORKSHOP_TEMPLATE) || !mkdtemp(workshop->text))
        return unusable(parent, error);
    return WS_OK;
}

static int remove_visited(const char *path, const struct stat *info, int type, struct FTW *position)
{
    (void)info, (void)type, (void)position;
    (void)remove(path); /* another process may be sweeping too */
    return 0;
}

void ws_workshop_remove(const ws_path *workshop)
{
    enum { OPEN_FOLDERS = 4 };
    (void)nftw(workshop->text, remove_visited, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}

void ws_workshop_sweep(const char *parent, time_t age)
{
    DIR *listing = opendir(parent);
    if (!listing) return;
    for (const struct dirent *item; (item = readdir(listing));) {
        ws_path path;
        struct stat info;
        if (strlen(item->d_name) == strlen(WORKSHOP_TEMPLATE) &&
            strncmp(item->d_name, WORKSHOP_PREFIX, strlen(WORKSHOP_PREFIX)) == 0 &&
            ws_path_join(&path, parent, item->d_name) && lstat(path.text, &info) == 0 &&
            S_ISDIR(info.st_mode) && info.st_uid == geteuid() && time(NULL) - info.st_mtime >= age)
            ws_workshop_remove(&path);
    }
    closedir(listing);
}
