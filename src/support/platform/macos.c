#include "support/platform.h"

#ifdef __APPLE__
#include <crt_externs.h>
#include <fcntl.h>
#include <libproc.h>
#include <mach-o/loader.h>
#include <mach/mach.h>
#include <malloc/malloc.h>
#include <stdio.h>
#include <sys/acl.h>
#include <sys/sysctl.h>
#include <unistd.h>

static int64_t setting(const char *name)
{
    int64_t value = 0; /* a shorter one fills the low bytes */
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

int ws_processors(void)
{
    const int64_t count = setting("hw.activecpu");
    return count > 1 ? (int)count : 1;
}

/* The fast cores share theirs in clusters. */
int64_t ws_core_cache_bytes(void)
{
    const int64_t sharers = setting("hw.perflevel0.cpusperl2");
    return sharers ? setting("hw.perflevel0.l2cachesize") / sharers : 0;
}

void ws_describe_processor(ws_text *out)
{
    char model[256];
    size_t size = sizeof model;
    if (!sysctlbyname("machdep.cpu.brand_string", model, &size, NULL, 0)) ws_print(out, "%s", model);
}

struct timespec ws_modified(const struct stat *info)
{
    return info->st_mtimespec;
}

/* A home folder has a list too, but it only denies. */
bool ws_is_opened_by_access_list(const char *path, const struct stat *info)
{
    (void)info;
    acl_t list = acl_get_file(path, ACL_TYPE_EXTENDED);
    if (!list) return false;
    bool allows = false;
    acl_entry_t entry;
    for (int which = ACL_FIRST_ENTRY; !allows && !acl_get_entry(list, which, &entry);
         which = ACL_NEXT_ENTRY) {
        acl_tag_t tag;
        allows = acl_get_tag_type(entry, &tag) || tag == ACL_EXTENDED_ALLOW;
    }
    (void)acl_free(list);
    return allows;
}

/* A library ends with its last segment, and an object file with the names of its symbols. */
bool ws_is_whole_object(const char *path)
{
    FILE *file = fopen(path, "rbe");
    if (!file) return false;
    struct mach_header_64 header;
    struct stat info;
    bool whole = fread(&header, sizeof header, 1, file) == 1 && header.magic == MH_MAGIC_64 &&
                 fstat(fileno(file), &info) == 0;
    long at = sizeof header;
    for (uint32_t i = 0; whole && i < header.ncmds; i++) {
        union {
            struct load_command any;
            struct segment_command_64 segment;
            struct symtab_command symbols;
        } command = {0};
        whole = !fseek(file, at, SEEK_SET) && fread(&command, 1, sizeof command, file) >= sizeof command.any;
        at += command.any.cmdsize;
        const uint64_t end =
            command.any.cmd == LC_SEGMENT_64 ? command.segment.fileoff + command.segment.filesize
            : command.any.cmd == LC_SYMTAB   ? (uint64_t)command.symbols.stroff + command.symbols.strsize
                                             : (uint64_t)at;
        whole &= end <= (uint64_t)info.st_size;
    }
    (void)fclose(file);
    return whole;
}

int ws_open_unnamed_file(void)
{
    FILE *file = tmpfile();
    if (!file) return -1;
    const int descriptor = fcntl(fileno(file), F_DUPFD_CLOEXEC, 0);
    (void)fclose(file);
    return descriptor;
}

int ws_exchange_paths(const char *first, const char *second)
{
    return renamex_np(first, second, RENAME_SWAP);
}

char **ws_environment(void)
{
    return *_NSGetEnviron();
}

void ws_trim_heap(void)
{
    (void)malloc_zone_pressure_relief(NULL, 0);
}

void ws_visit_mappings(bool (*visit)(const ws_mapping *mapping, void *context), void *context)
{
    struct proc_regionwithpathinfo found;
    const struct proc_regioninfo *region = &found.prp_prinfo;
    for (uint64_t next = 0;
         proc_pidinfo(getpid(), PROC_PIDREGIONPATHINFO, next, &found, sizeof found) == sizeof found;) {
        next = region->pri_address + region->pri_size;
        const ws_mapping mapping = {region->pri_address, next, region->pri_protection & VM_PROT_EXECUTE,
                                    region->pri_inheritance != VM_INHERIT_SHARE, found.prp_vip.vip_path};
        if (*mapping.path && !visit(&mapping, context)) return;
    }
}

#endif
