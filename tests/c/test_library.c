/* Compiling and loading through the cache, on machines where things go wrong. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/cache.h"
#include "runtime/cpu/compiler.h"
#include "runtime/cpu/library.h"
#include "scratch.h"
#include "suite.h"

/* A user's folders, and a compiler that counts its runs. */
typedef struct {
    ws_path home, cache, temporary, runs;
} machine;

/* `before` is shell code that runs ahead of the real compiler. */
static void install_compiler(const machine *user, const char *before)
{
    char script[1024];
    (void)snprintf(script, sizeof script, "#!/bin/sh\nprintf x >> \"$HOME/runs\"\n%s\nexec cc \"$@\"\n",
                   before);
    ws_path path = scratch_file(&user->home, "my cc", script);
    CU_ASSERT_EQUAL(chmod(path.text, S_IRWXU), 0);
    setenv("CC", path.text, 1);
}

static machine new_machine(void)
{
    machine user = {.home = scratch_folder()};
    user.cache = scratch_path(&user.home, "cache");
    user.temporary = scratch_path(&user.home, "tmp");
    user.runs = scratch_file(&user.home, "runs", "");
    CU_ASSERT(mkdir(user.temporary.text, S_IRWXU) == 0 && mkdir(user.cache.text, S_IRWXU) == 0);
    setenv("HOME", user.home.text, 1);
    setenv("TMPDIR", user.temporary.text, 1);
    setenv("WHOLESTEP_CACHE_DIR", user.cache.text, 1);
    unsetenv("WHOLESTEP_CACHE_MB");
    unsetenv("XDG_CACHE_HOME");
    install_compiler(&user, "");
    return user;
}

static void retire(const machine *user)
{
    CU_ASSERT_EQUAL(scratch_count(&user->temporary), 0);
    ws_workshop_remove(&user->home);
}

static off_t size_of(const ws_path *file)
{
    struct stat info;
    return stat(file->text, &info) == 0 ? info.st_size : -1;
}

typedef struct {
    char text[64];
} source;

static source source_for(int number)
{
    source code;
    (void)snprintf(code.text, sizeof code.text, "const int answer = %d;\n", number);
    return code;
}

static ws_status load(int number, ws_error *error)
{
    ws_library *library = NULL;
    source code = source_for(number);
    ws_status status = ws_library_load(code.text, 1, &library, error);
    const int *answer = library ? ws_library_symbol(library, "answer") : NULL;
    if (status == WS_OK && (!answer || *answer != number)) status = WS_INVALID;
    ws_library_free(library);
    return status;
}

static bool loads(int number)
{
    return load(number, NULL) == WS_OK;
}

static ws_path entry_for(const machine *user, int number)
{
    ws_compiler compiler;
    CU_ASSERT_EQUAL_FATAL(ws_compiler_find(&compiler, NULL), WS_OK);
    source code = source_for(number);
    ws_digest key = ws_compiler_key(&compiler, code.text);
    ws_path entry;
    CU_ASSERT_FATAL(ws_cache_find(&user->cache, &key, &entry));
    return entry;
}

static void set_age(const ws_path *path, time_t seconds)
{
    struct timespec then = {.tv_sec = time(NULL) - seconds};
    CU_ASSERT_EQUAL(utimensat(AT_FDCWD, path->text, (struct timespec[]){then, then}, 0), 0);
}

static void compiles_once_for_each_source_and_compiler(void)
{
    machine user = new_machine();
    CU_ASSERT(loads(1) && loads(2) && loads(1) && loads(2));
    CU_ASSERT_EQUAL(size_of(&user.runs), 2);
    install_compiler(&user, ": a newer version");
    CU_ASSERT(loads(1));
    CU_ASSERT_EQUAL(size_of(&user.runs), 3);
    setenv("CC", "cc -DFLAG=1", 1);
    CU_ASSERT(loads(1));
    setenv("CC", "cc -DFLAG=2", 1);
    CU_ASSERT(loads(1));
    CU_ASSERT_EQUAL(scratch_count(&user.cache), 5);
    retire(&user);
}

static void the_usual_folder_is_private(void)
{
    machine user = new_machine();
    unsetenv("WHOLESTEP_CACHE_DIR");
    mode_t mask = umask(0);
    CU_ASSERT(loads(1));
    umask(mask);
    user.cache = scratch_path(&user.home, ".cache/wholestep");
    ws_path entry = entry_for(&user, 1);
    struct stat info;
    CU_ASSERT(stat(user.cache.text, &info) == 0 && !(info.st_mode & (S_IRWXG | S_IRWXO)));
    CU_ASSERT(stat(entry.text, &info) == 0 && !(info.st_mode & (S_IRWXG | S_IRWXO)));
    retire(&user);
}

static void damaged_entries_are_rebuilt(void)
{
    machine user = new_machine();
    CU_ASSERT(loads(1) && loads(2));
    ws_path entry = entry_for(&user, 1), other = entry_for(&user, 2);
    const off_t lengths[] = {0, 10, size_of(&entry) / 2, size_of(&entry) - 1};
    for (int i = 0; i < 4; i++)
        CU_ASSERT(truncate(entry.text, lengths[i]) == 0 && loads(1));
    CU_ASSERT(rename(other.text, entry.text) == 0 && loads(1));
    CU_ASSERT(chmod(entry.text, 0666) == 0 && loads(1));
    CU_ASSERT(loads(1));
    CU_ASSERT_EQUAL(size_of(&user.runs), 2 + 6);
    retire(&user);
}

static void a_folder_that_others_can_write_is_not_used(void)
{
    machine user = new_machine();
    CU_ASSERT(loads(1));
    CU_ASSERT(chmod(user.cache.text, 0777) == 0 && loads(1) && loads(2));
    CU_ASSERT_EQUAL(size_of(&user.runs), 3);
    CU_ASSERT_EQUAL(scratch_count(&user.cache), 1);

    ws_path inside = scratch_path(&user.cache, "inside"), folder;
    setenv("WHOLESTEP_CACHE_DIR", inside.text, 1);
    ws_error error;
    CU_ASSERT_EQUAL(ws_cache_folder(&folder, &error), WS_UNSUPPORTED);
    CU_ASSERT_PTR_NOT_NULL(strstr(error.message, "other users can write"));
    CU_ASSERT_EQUAL(chmod(user.cache.text, 0777 | S_ISVTX), 0);
    CU_ASSERT_EQUAL(ws_cache_folder(&folder, &error), WS_OK);
    retire(&user);
}

static void an_unwritable_home_still_compiles(void)
{
    machine user = new_machine();
    setenv("WHOLESTEP_CACHE_DIR", scratch_path(&user.runs, "below a file").text, 1);
    CU_ASSERT(loads(1));
    setenv("WHOLESTEP_CACHE_DIR", user.cache.text, 1);
    CU_ASSERT(loads(2));
    CU_ASSERT(chmod(user.cache.text, S_IRUSR | S_IXUSR) == 0 && loads(2) && loads(3));
    CU_ASSERT_EQUAL(size_of(&user.runs), 3);
    CU_ASSERT_EQUAL(chmod(user.cache.text, S_IRWXU), 0);
    retire(&user);
}

static void a_full_cache_disk_still_compiles(void)
{
    machine user = new_machine();
    install_compiler(&user, "case $TMPDIR in */cache/*) echo 'ld: No space left on device'; exit 1; esac");
    CU_ASSERT(loads(1));
    CU_ASSERT_EQUAL(scratch_count(&user.cache), 0);
    retire(&user);
}

static void no_room_anywhere_fails_cleanly(void)
{
    machine user = new_machine();
    struct rlimit usual;
    CU_ASSERT_EQUAL_FATAL(getrlimit(RLIMIT_FSIZE, &usual), 0);
    (void)signal(SIGXFSZ, SIG_IGN); /* as Python does */
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, usual.rlim_max});
    ws_error error;
    ws_status status = load(1, &error);
    setrlimit(RLIMIT_FSIZE, &usual);
    CU_ASSERT(status == WS_BUILD_FAILED && strstr(error.message, "cannot write"));
    CU_ASSERT_EQUAL(scratch_count(&user.cache), 0);
    CU_ASSERT(loads(1));
    retire(&user);
}

static void a_killed_compiler_leaves_nothing(void)
{
    machine user = new_machine();
    install_compiler(&user, "printf half > \"$TMPDIR/step.so\"; kill -KILL $$");
    ws_error error;
    CU_ASSERT(load(1, &error) == WS_BUILD_FAILED && strstr(error.message, "interrupted"));
    CU_ASSERT_EQUAL(scratch_count(&user.cache), 0);
    retire(&user);
}

static pid_t load_in_child(int first, int second)
{
    pid_t child = fork();
    if (!child) _exit(loads(first) && loads(second) ? EXIT_SUCCESS : EXIT_FAILURE);
    return child;
}

static int status_of(pid_t child)
{
    int status = -1;
    CU_ASSERT_EQUAL(waitpid(child, &status, 0), child);
    return status;
}

static void what_a_killed_process_leaves_is_swept(void)
{
    machine user = new_machine();
    install_compiler(&user, "printf %s \"$TMPDIR\" > \"$HOME/workshop\"; kill -KILL $PPID; exit");
    CU_ASSERT(WIFSIGNALED(status_of(load_in_child(1, 1))));
    install_compiler(&user, "");
    CU_ASSERT(loads(1));
    CU_ASSERT_EQUAL(scratch_count(&user.cache), 2); /* it might belong to a live build */

    ws_path abandoned = {{0}};
    FILE *file = fopen(scratch_path(&user.home, "workshop").text, "r");
    CU_ASSERT(file && fgets(abandoned.text, sizeof abandoned.text, file));
    CU_ASSERT_FATAL(file && fclose(file) == 0);
    set_age(&abandoned, 7200);
    ws_cache_trim(&user.cache);
    CU_ASSERT_EQUAL(scratch_count(&user.cache), 1);
    retire(&user);
}

static void eight_processes_share_the_cache(void)
{
    machine user = new_machine();
    for (int evicting = 0; evicting < 2; evicting++) {
        if (evicting) setenv("WHOLESTEP_CACHE_MB", "0", 1);
        pid_t children[8];
        for (int i = 0; i < 8; i++)
            children[i] = load_in_child(evicting, 10 + evicting + i % 2);
        for (int i = 0; i < 8; i++)
            CU_ASSERT_EQUAL(status_of(children[i]), 0);
        CU_ASSERT_EQUAL(scratch_count(&user.cache), evicting ? 0 : 3);
    }
    retire(&user);
}

static void the_least_recently_used_go_first(void)
{
    machine user = new_machine();
    ws_path foreign = scratch_file(&user.cache, "notes.so", "not ours");
    CU_ASSERT(loads(1) && loads(2));
    ws_path first = entry_for(&user, 1), second = entry_for(&user, 2);
    set_age(&first, 200);
    set_age(&second, 100);
    char limit[32];
    (void)snprintf(limit, sizeof limit, "%f", 2.5e-6 * (double)size_of(&first));
    setenv("WHOLESTEP_CACHE_MB", limit, 1);
    CU_ASSERT(loads(1) && loads(3));
    CU_ASSERT(size_of(&first) > 0 && size_of(&second) < 0);

    ws_cache_usage usage;
    CU_ASSERT_EQUAL(ws_cache_measure(&user.cache, &usage, NULL), WS_OK);
    CU_ASSERT(usage.entries == 2 && usage.bytes <= usage.limit_bytes);
    CU_ASSERT_EQUAL(ws_cache_clear(&user.cache, NULL), WS_OK);
    CU_ASSERT(scratch_count(&user.cache) == 1 && size_of(&foreign) > 0);
    retire(&user);
}

static void a_missing_or_broken_compiler_is_named(void)
{
    machine user = new_machine();
    ws_error error;
    install_compiler(&user, "echo 'fatal error: math.h: No such file'; exit 1");
    CU_ASSERT(load(1, &error) == WS_NO_COMPILER && strstr(error.message, "math.h"));
    setenv("CC", "no-such-compiler", 1);
    CU_ASSERT(load(1, &error) == WS_NO_COMPILER && strstr(error.message, "no-such-compiler"));

    const char *original = getenv("PATH");
    char *path = strdup(original ? original : "");
    unsetenv("CC");
    setenv("PATH", user.temporary.text, 1);
    CU_ASSERT_EQUAL(load(1, &error), WS_NO_COMPILER);
    setenv("PATH", path, 1);
    free(path);
    retire(&user);
}

static void a_compiler_without_openmp_serves(void)
{
    machine user = new_machine();
    install_compiler(&user, "case $* in *-fopenmp*) echo 'error: unknown option'; exit 1; esac");
    CU_ASSERT(loads(1));
    retire(&user);
}

static void bad_source_gives_the_compilers_words(void)
{
    machine user = new_machine();
    ws_library *library = NULL;
    ws_error error;
    CU_ASSERT_EQUAL(ws_library_load("#error these words\n", 1, &library, &error), WS_BUILD_FAILED);
    CU_ASSERT(!library && strstr(error.message, "these words"));
    CU_ASSERT_EQUAL(scratch_count(&user.cache), 0);
    retire(&user);
}

static void the_host_may_ignore_its_children(void)
{
    machine user = new_machine();
    (void)signal(SIGCHLD, SIG_IGN);
    CU_ASSERT(loads(1));
    (void)signal(SIGCHLD, SIG_DFL);
    retire(&user);
}

WS_SUITE("library", WS_TEST(compiles_once_for_each_source_and_compiler), WS_TEST(the_usual_folder_is_private),
         WS_TEST(damaged_entries_are_rebuilt), WS_TEST(a_folder_that_others_can_write_is_not_used),
         WS_TEST(an_unwritable_home_still_compiles), WS_TEST(a_full_cache_disk_still_compiles),
         WS_TEST(no_room_anywhere_fails_cleanly), WS_TEST(a_killed_compiler_leaves_nothing),
         WS_TEST(what_a_killed_process_leaves_is_swept), WS_TEST(eight_processes_share_the_cache),
         WS_TEST(the_least_recently_used_go_first), WS_TEST(a_missing_or_broken_compiler_is_named),
         WS_TEST(a_compiler_without_openmp_serves), WS_TEST(bad_source_gives_the_compilers_words),
         WS_TEST(the_host_may_ignore_its_children))
