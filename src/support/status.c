#include "support/status.h"

#include <stdarg.h>
#include <stdio.h>

ws_status ws_fail(ws_error *error, ws_status status, const char *format, ...)
{
    if (!error) return status;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}
