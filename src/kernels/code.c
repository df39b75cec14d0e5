#include "kernels/code.h"

#include <stdarg.h>
#include <stdio.h>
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

ws_code ws_expression(ws_op op, ws_dtype dtype, const ws_code *operands)
{
    ws_code code = {""};
    const char *rest = ws_ops[op].expression;
    for (const char *mark = NULL; (mark = strchr(rest, '$')); rest = mark + 2)
        code = ws_code_of("%s%.*s%s", code.text, (int)(mark - rest), rest,
                          mark[1] == 'T' ? ws_dtypes[dtype].name : operands[mark[1] - '0'].text);
    return ws_code_of("%s%s", code.text, rest);
}
