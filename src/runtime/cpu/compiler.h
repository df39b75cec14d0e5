/* The system's C compiler: $CC, which may carry arguments, or else the first of cc, gcc and clang on PATH. */
#pragma once

#include "support/folder.h"
#include "support/sha256.h"

enum { WS_MAX_COMPILER_WORDS = 32 };

typedef struct {
    ws_path program;
    char words[4096]; /* the command's words, one after another, each NUL-terminated */
    int word_count;
} ws_compiler;

/* Fails with WS_NO_COMPILER. Neither this nor ws_compiler_key starts a process. */
ws_status ws_compiler_find(ws_compiler *compiler, ws_error *error);

/* A digest of all that decides the machine code: the source, the compiler, its flags and this CPU. */
ws_digest ws_compiler_key(const ws_compiler *compiler, const char *source);

/* Builds a shared library in `workshop`, without OpenMP if the compiler lacks it. Fails as ws_library_load
 * does, or with WS_UNSUPPORTED if the workshop has no room. A source of many `pieces` is compiled
 * several times at once, with WS_PARTS defined and each WS_PART below it. */
ws_status ws_compiler_build(const ws_compiler *compiler, const char *source, int pieces,
                            const ws_path *workshop, ws_path *library, ws_error *error);
