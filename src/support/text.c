#include "support/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { USUAL_LENGTH = 128 };

/* Formats into the room that there is, and again only if that was too little. */
static void append(ws_text *text, const char *format, va_list arguments)
{
    for (size_t needed = USUAL_LENGTH; !text->failed && WS_RESERVE(text->bytes, needed + 1);) {
        size_t room = text->bytes.capacity - text->bytes.count;
        va_list copy;
        va_copy(copy, arguments);
        int length = vsnprintf(text->bytes.items + text->bytes.count, room, format, copy);
        va_end(copy);
        if (length >= 0 && (size_t)length < room) {
            text->bytes.count += (size_t)length;
            return;
        }
        text->bytes.items[text->bytes.count] = 0;
        if (length < 0) break;
        needed = (size_t)length;
    }
    text->failed = true;
}

#define APPEND_ARGUMENTS(text, format) \
    do { \
        va_list arguments; \
        va_start(arguments, format); \
        append(text, format, arguments); \
        va_end(arguments); \
    } while (0)

void ws_print(ws_text *text, const char *format, ...)
{
    APPEND_ARGUMENTS(text, format);
}

void ws_line(ws_text *text, const char *format, ...)
{
    ws_print(text, "%*s", 4 * text->depth, "");
    APPEND_ARGUMENTS(text, format);
    ws_print(text, "\n");
}

void ws_open(ws_text *text, const char *format, ...)
{
    ws_print(text, "%*s", 4 * text->depth++, "");
    APPEND_ARGUMENTS(text, format);
    ws_print(text, " {\n");
}

void ws_close(ws_text *text)
{
    text->depth--;
    ws_line(text, "}");
}

void ws_close_levels(ws_text *text, int levels)
{
    while (levels-- > 0)
        ws_close(text);
}

const char *ws_text_string(const ws_text *text)
{
    return text->bytes.items ? text->bytes.items : "";
}

void ws_text_free(ws_text *text)
{
    free(text->bytes.items);
    *text = (ws_text){0};
}

void ws_print_numbers(ws_text *text, const char *separator, const int64_t *numbers, int count)
{
    for (int i = 0; i < count; i++)
        ws_print(text, "%s%" PRId64, i ? separator : "", numbers[i]);
}
