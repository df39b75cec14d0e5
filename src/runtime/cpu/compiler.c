#define _GNU_SOURCE
#include "runtime/cpu/compiler.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "support/integers.h"
#include "support/platform.h"
#include "support/process.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { MOST_PARTS = 8, PIECES_IN_A_PART = 8 };

static const char *const flags[] = {
    "-O2",
#if defined(__aarch64__) || defined(__powerpc64__)
    "-mcpu=native",
#else
    "-march=native",
#endif
    "-fwrapv", /* integers wrap, as PyTorch's do */
    "-fno-math-errno",
    "-ffp-contract=off", /* or one reader of a product would see it rounded, and another not */
    "-Wno-psabi",        /* vectors never cross the library's boundary */
    "-fPIC",
    WS_LIBRARY_FLAGS,
#ifndef NDEBUG /* newer compilers refuse these, so the tests must, whichever they run with */
    "-Werror=implicit-function-declaration",
    "-Werror=incompatible-pointer-types",
    "-Werror=int-conversion",
#endif
#ifdef WS_SANITIZE
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
#endif
};

static bool is_program(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) && access(path, X_OK) == 0;
}

/* Relative folders on PATH are skipped: a training script's working folder may be anybody's. */
static bool find_program(const char *name, ws_path *path)
{
    if (strchr(name, '/'))
        return (size_t)snprintf(path->text, sizeof path->text, "%s", name) < sizeof path->text &&
               is_program(name);
    const char *folders = getenv("PATH");
    if (!folders) folders = "/usr/bin:/bin";
    while (*(folders += strspn(folders, ":"))) {
        int length = (int)strcspn(folders, ":");
        size_t needed = (size_t)snprintf(path->text, sizeof path->text, "%.*s/%s", length, folders, name);
        if (*folders == '/' && needed < sizeof path->text && is_program(path->text)) return true;
        folders += length;
    }
    return false;
}

static bool use_command(ws_compiler *compiler, const char *command)
{
    if (strlen(command) >= sizeof compiler->words) return false;
    const char *separators =
        find_program(command, &compiler->program) ? "" : " \t"; /* a path may hold spaces */
    char *word = compiler->words;
    for (compiler->word_count = 0; *(command += strspn(command, separators)); compiler->word_count++) {
        size_t length = strcspn(command, separators);
        memcpy(word, command, length);
        word[length] = '\0';
        word += length + 1;
        command += length;
    }
    return compiler->word_count > 0 && compiler->word_count <= WS_MAX_COMPILER_WORDS &&
           find_program(compiler->words, &compiler->program);
}

ws_status ws_compiler_find(ws_compiler *compiler, ws_error *error)
{
    const char *chosen = getenv("CC");
    if (chosen && *chosen) {
        if (use_command(compiler, chosen)) return WS_OK;
        return ws_fail(error, WS_NO_COMPILER, "no C compiler: CC is \"%s\", which was not found", chosen);
    }
    if (use_command(compiler, "cc") || use_command(compiler, "gcc") || use_command(compiler, "clang"))
        return WS_OK;
    return ws_fail(error, WS_NO_COMPILER,
                   "no C compiler: none of cc, gcc and clang is on PATH, and CC is not set");
}

/* Size and date stand for the version, which only a process could tell. */
static void hash_program(ws_sha256 *hash, const char *name)
{
    ws_path path;
    struct stat info;
    if (!find_program(name, &path) || stat(path.text, &info) != 0) return;
    const int64_t identity[] = {info.st_size, ws_modified(&info).tv_sec, ws_modified(&info).tv_nsec};
    ws_sha256_add_string(hash, path.text);
    ws_sha256_add(hash, identity, sizeof identity);
}

/* Machines that share a home folder must not share code built for one of them. */
static void hash_cpu(ws_sha256 *hash)
{
    ws_text processor = {0};
    ws_describe_processor(&processor);
    const char *description = ws_text_string(&processor);
    struct utsname host;
    if ((processor.failed || !*description) && uname(&host) == 0) description = host.nodename;
    ws_sha256_add_string(hash, description);
    ws_text_free(&processor);
}

ws_digest ws_compiler_key(const ws_compiler *compiler, const char *source)
{
    ws_sha256 hash = ws_sha256_start();
    ws_sha256_add_string(&hash, source);
    const char *word = compiler->words;
    for (int i = 0; i < compiler->word_count; i++, word += strlen(word) + 1) {
        ws_sha256_add_string(&hash, word);
        hash_program(&hash, word); /* in "ccache gcc", the second word is the compiler */
    }
    for (size_t i = 0; i < COUNT(flags); i++)
        ws_sha256_add_string(&hash, flags[i]);
    hash_cpu(&hash);
    return ws_sha256_finish(hash);
}

/* Skips the warnings before the first error, since a message has room for only a few lines. */
static const char *first_error(const char *output)
{
    const char *line = strstr(output, "error: ");
    if (!line) return output;
    while (line > output && line[-1] != '\n')
        line--;
    return line;
}

/* Runs the compiler with our flags and then `ending`, to make `output`. Returns WS_INVALID if it ran to its
 * end and refused. */
static ws_status invoke(const ws_compiler *compiler, const char *const *ending, const ws_path *workshop,
                        const ws_path *output, ws_error *error)
{
    (void)unlink(output->text); /* an earlier attempt's output must not pass for this one's */
    const char *arguments[WS_MAX_COMPILER_WORDS + COUNT(flags) + MOST_PARTS + 8];
    const char *name = compiler->program.text, *word = compiler->words;
    arguments[0] = name;
    for (int i = 1; i < compiler->word_count; i++)
        arguments[i] = word += strlen(word) + 1;
    memcpy(arguments + compiler->word_count, flags, sizeof flags);
    const char **next = arguments + compiler->word_count + COUNT(flags);
    *next++ = "-o";
    *next++ = output->text;
    while ((*next++ = *ending))
        ending++;

    ws_process_result result;
    int failure = ws_process_run(name, arguments, workshop->text, &result);
    if (failure) {
        ws_status status = failure == ENOMEM ? WS_NO_MEMORY : WS_NO_COMPILER;
        if (failure == EAGAIN || failure == EMFILE || failure == ENFILE)
            status = WS_BUILD_FAILED; /* may pass */
        return ws_fail(error, status, "cannot run %s: %s", name, strerror(failure));
    }
    bool unknown =
        result.end == WS_PROCESS_UNKNOWN; /* the exit status can be lost, so the file must vouch for itself */
    if ((result.end == WS_PROCESS_SUCCEEDED || unknown) && ws_is_whole_object(output->text)) return WS_OK;
    if (result.end == WS_PROCESS_KILLED || (unknown && !*result.output))
        return ws_fail(error, WS_BUILD_FAILED, "%s was interrupted", name);
    if (strstr(result.output, "No space left on device") || strstr(result.output, "Disk quota exceeded"))
        return ws_fail(error, WS_UNSUPPORTED, "no space is left in %s", workshop->text);
    return ws_fail(error, WS_INVALID, "%s failed: %s", name,
                   *result.output ? first_error(result.output) : "it made no library");
}

static ws_status write_source(const char *source, const ws_path *workshop, ws_path *file, ws_error *error)
{
    if (ws_path_join(file, workshop->text, "step.c") && ws_write_file(file, source, strlen(source)))
        return WS_OK;
    return ws_fail(error, WS_UNSUPPORTED, "cannot write in %s: %s", workshop->text, strerror(errno));
}

static ws_status compile(const ws_compiler *compiler, const char *source, bool openmp,
                         const ws_path *workshop, const ws_path *library, ws_error *error)
{
    ws_path file;
    ws_status status = write_source(source, workshop, &file, error);
    if (status != WS_OK) return status;
    return invoke(compiler, (const char *[]){file.text, "-lm", openmp ? WS_OPENMP_FLAG : NULL, NULL},
                  workshop, library, error);
}

/* Building in parts, one for each processor. */

typedef struct {
    const ws_compiler *compiler;
    const ws_path *workshop, *file;
    int number, count;
    ws_path object;
    pthread_t thread;
    bool started;
    ws_status status;
    ws_error error;
} part;

static void *compile_part(void *argument)
{
    part *own = argument;
    char name[32], number[32], count[32];
    (void)snprintf(name, sizeof name, "part%d.o", own->number);
    (void)snprintf(number, sizeof number, "-DWS_PART=%d", own->number);
    (void)snprintf(count, sizeof count, "-DWS_PARTS=%d", own->count);
    const char *const ending[] = {own->file->text, "-c", WS_OPENMP_FLAG, number, count, NULL};
    own->status = ws_path_join(&own->object, own->workshop->text, name)
                      ? invoke(own->compiler, ending, own->workshop, &own->object, &own->error)
                      : WS_INVALID;
    return NULL;
}

/* Returns WS_INVALID if the source should be compiled whole instead. */
static ws_status compile_in_parts(const ws_compiler *compiler, const char *source, int pieces,
                                  const ws_path *workshop, const ws_path *library, ws_error *error)
{
    ws_path file;
    int count = (int)ws_min(ws_min(pieces / PIECES_IN_A_PART, MOST_PARTS), ws_processors());
    part *parts = count > 1 && write_source(source, workshop, &file, NULL) == WS_OK
                      ? calloc((size_t)count, sizeof *parts)
                      : NULL;
    if (!parts) return WS_INVALID;
    for (int i = 0; i < count; i++) {
        parts[i] = (part){compiler, workshop, &file, i, .count = count};
        parts[i].started = i + 1 < count && !pthread_create(&parts[i].thread, NULL, compile_part, &parts[i]);
        if (!parts[i].started) compile_part(&parts[i]);
    }
    const char *ending[MOST_PARTS + 3] = {NULL};
    ws_status status = WS_OK;
    for (int i = 0; i < count; i++) {
        if (parts[i].started) pthread_join(parts[i].thread, NULL);
        ending[i] = parts[i].object.text;
        if (parts[i].status != WS_OK && (status == WS_OK || status == WS_INVALID))
            status = ws_fail(error, parts[i].status, "%s", parts[i].error.message);
    }
    ending[count] = "-lm";
    ending[count + 1] = WS_OPENMP_FLAG;
    if (status == WS_OK) status = invoke(compiler, ending, workshop, library, error);
    free(parts);
    return status;
}

ws_status ws_compiler_build(const ws_compiler *compiler, const char *source, int pieces,
                            const ws_path *workshop, ws_path *library, ws_error *error)
{
    static const char probe[] = "#include <math.h>\n"
                                "double probe(double x) { return exp(x); }\n";
    if (!ws_path_join(library, workshop->text, "step.so"))
        return ws_fail(error, WS_UNSUPPORTED, "the path of %s is too long", workshop->text);
    ws_status status = compile_in_parts(compiler, source, pieces, workshop, library, error);
    if (status == WS_INVALID) status = compile(compiler, source, true, workshop, library, error);
    if (status != WS_INVALID) return status;

    /* Only a refusal pays for finding what is at fault: the source, OpenMP or the whole compiler. */
    if (compile(compiler, probe, true, workshop, library, NULL) != WS_INVALID) return WS_BUILD_FAILED;
    status = compile(compiler, probe, false, workshop, library, error);
    if (status != WS_OK) return status == WS_INVALID ? WS_NO_COMPILER : status;
    status = compile(compiler, source, false, workshop, library, error);
    return status == WS_INVALID ? WS_BUILD_FAILED : status;
}
