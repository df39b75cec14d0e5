/* Which group-writable folders count as private. The account databases are replaced by the functions here. */
#define _GNU_SOURCE
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "scratch.h"
#include "suite.h"

static struct passwd account = {.pw_name = "ada"};
static struct group team;

int getpwuid_r(uid_t id, struct passwd *entry, char *text, size_t size, struct passwd **found)
{
    (void)id, (void)text, (void)size;
    *entry = account;
    *found = entry;
    return 0;
}

int getgrgid_r(gid_t id, struct group *entry, char *text, size_t size, struct group **found)
{
    (void)id, (void)text, (void)size;
    *entry = team;
    *found = entry;
    return 0;
}

static bool is_private(char *group_name, char *member, bool is_primary)
{
    ws_path folder = scratch_folder(), resolved;
    gid_t group = geteuid() ? getegid() : 1234;
    CU_ASSERT(chown(folder.text, geteuid(), group) == 0 && chmod(folder.text, 0770) == 0);
    account.pw_gid = is_primary ? group : group + 1;
    team = (struct group){.gr_name = group_name, .gr_mem = (char *[]){member, NULL}};
    ws_status status = ws_folder_private(folder.text, &resolved, NULL);
    ws_workshop_remove(&folder);
    return status == WS_OK;
}

static void only_a_group_of_ones_own_may_write(void)
{
    CU_ASSERT(is_private("ada", NULL, true));
    CU_ASSERT(is_private("ada", "ada", true));
    CU_ASSERT_FALSE(is_private("ada", "bob", true));
    CU_ASSERT_FALSE(is_private("staff", NULL, true));
    CU_ASSERT_FALSE(is_private("ada", NULL, false));
}

WS_SUITE("folder", WS_TEST(only_a_group_of_ones_own_may_write))
