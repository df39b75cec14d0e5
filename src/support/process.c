#define _GNU_SOURCE
#include "support/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/platform.h"

static bool same_variable(const char *setting, const char *other)
{
    return strncmp(setting, other, strcspn(other, "=") + 1) == 0;
}

/* Our environment with two settings replaced. The caller frees the array, but not its strings. */
static char **environment_with(char *first, char *second)
{
    char **ours = ws_environment();
    size_t count = 0, kept = 0;
    while (ours && ours[count])
        count++;
    char **settings = calloc(count + 3, sizeof *settings);
    if (!settings) return NULL;
    for (size_t i = 0; i < count; i++)
        if (!same_variable(ours[i], first) && !same_variable(ours[i], second)) settings[kept++] = ours[i];
    settings[kept] = first;
    settings[kept + 1] = second;
    return settings;
}

/* The child stays in our process group, with no signal blocked, so that Ctrl-C reaches it. */
static int spawn(pid_t *child, const char *program, const char *const *arguments, char **environment,
                 int output)
{
    sigset_t none, restored;
    sigemptyset(&none);
    sigemptyset(&restored);
    sigaddset(&restored, SIGCHLD); /* a compiler driver waits for children of its own */
    sigaddset(&restored, SIGPIPE);

    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t actions;
    int failure = posix_spawnattr_init(&attributes);
    if (failure) return failure;
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &restored);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    failure = posix_spawn_file_actions_init(&actions);
    if (!failure) {
        failure = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
        if (!failure) failure = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
        if (!failure)
            failure = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
        if (!failure)
            failure =
                posix_spawn(child, program, &actions, &attributes, (char *const *)arguments, environment);
        posix_spawn_file_actions_destroy(&actions);
    }
    posix_spawnattr_destroy(&attributes);
    return failure;
}

static ws_process_end wait_for(pid_t child)
{
    int status;
    while (waitpid(child, &status, 0) < 0)
        if (errno != EINTR) return WS_PROCESS_UNKNOWN;
    if (WIFSIGNALED(status)) return WS_PROCESS_KILLED;
    return WEXITSTATUS(status) == 0 ? WS_PROCESS_SUCCEEDED : WS_PROCESS_FAILED;
}

int ws_process_run(const char *program, const char *const *arguments, const char *temporary,
                   ws_process_result *result)
{
    int output = ws_open_unnamed_file(); /* a pipe would stay open in whatever another thread forks */
    if (output < 0) return errno;

    char locale[] = "LC_ALL=C", *temporary_setting = NULL, **environment = NULL;
    if (asprintf(&temporary_setting, "TMPDIR=%s", temporary) < 0)
        temporary_setting = NULL;
    else
        environment = environment_with(locale, temporary_setting);

    pid_t child;
    int failure = environment ? spawn(&child, program, arguments, environment, output) : ENOMEM;
    if (!failure) {
        result->end = wait_for(child);
        ssize_t length = pread(output, result->output, sizeof result->output - 1, 0);
        result->output[length > 0 ? length : 0] = '\0';
    }
    free(environment);
    free(temporary_setting);
    close(output);
    return failure;
}
