#include "kernels/code.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

ws_code ws_code_of(const char *format, ...)
{
    ws_code code;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(code.text, sizeof code.text, format, arguments);
    va_end(arguments);
    if ((size_t)length >= sizeof code.text) return (ws_code){"ws_code_too_long"}; /* fails the build */
    return code;
}

void ws_list_size(ws_size_list *list, int64_t number)
{
    list->failed |= !WS_PUSH(list->numbers, number);
}

size_t ws_place_of_size(ws_size_list *list, int64_t number)
{
    size_t at = 0;
    while (at < list->numbers.count && list->numbers.items[at] != number)
        at++;
    if (at == list->numbers.count) ws_list_size(list, number);
    return at;
}

ws_code ws_size_code(ws_size_list *list, int64_t number)
{
    if (number == INT64_MIN) return ws_code_of("INT64_MIN");
    if (!list || !ws_varies(number)) return ws_code_of("%" PRId64, number);
    return ws_code_of("sizes[%zu]", ws_place_of_size(list, number));
}

ws_code ws_expression(ws_op op, ws_dtype dtype, const ws_code *operands)
{
    ws_code code = {""};
    const char *rest = ws_ops[op].expression;
    for (const char *mark = NULL; (mark = strchr(rest, '$')); rest = mark + 2)
        code = ws_code_of("%s%.*s%s", code.text, (int)(mark - rest), rest,
                          mark[1] == 'T' ? ws_dtypes[dtype].name : operands[mark[1] - '0'].text);
    return ws_code_of("%s%s", code.text, rest);
}

ws_code ws_combine(const ws_instruction *line, ws_code a, ws_code b)
{
    ws_op op = line->op == WS_SUM ? WS_ADD : line->op == WS_MAX ? WS_MAXIMUM : WS_MINIMUM;
    return ws_expression(op, line->dtype, (ws_code[]){a, b});
}

ws_code ws_sized_distance(ws_size_list *list, const ws_nest *nest, int access, unsigned axes)
{
    ws_code sum = {""};
    for (int axis = 0; axis < nest->rank; axis++) {
        int64_t stride = nest->accesses.items[access].strides[axis];
        if (!stride || nest->sizes[axis] == 1 || !(axes >> axis & 1)) continue;
        sum = ws_code_of("%s%si%d", sum.text, *sum.text ? " + " : "", axis);
        if (stride != 1) sum = ws_code_of("%s * %s", sum.text, ws_size_code(list, stride).text);
    }
    return *sum.text ? sum : ws_code_of("0");
}

static bool same_text(const void *context, int32_t a, int32_t b)
{
    const ws_text *texts = context;
    return !strcmp(ws_text_string(&texts[a]), ws_text_string(&texts[b]));
}

const char *ws_add_function(ws_function_set *set, ws_text text, int32_t *number, ws_text *file)
{
    int32_t fresh = (int32_t)set->texts.count;
    *number = WS_NONE;
    if (!text.failed && WS_RESERVE(set->texts, 1)) {
        set->texts.items[fresh] = text;
        *number = ws_table_intern(&set->table, ws_hash_bytes(1, text.bytes.items, text.bytes.count), fresh,
                                  same_text, set->texts.items);
    }
    file->failed |= *number < 0;
    if (*number == fresh) return ws_text_string(&set->texts.items[set->texts.count++]);
    ws_text_free(&text);
    return NULL;
}

void ws_function_set_free(ws_function_set *set)
{
    WS_EACH (text, set->texts)
        ws_text_free(text);
    free(set->texts.items);
    free(set->table.entries);
}
