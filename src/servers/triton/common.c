#include "servers/triton/common.h"

#include <stdarg.h>
#include <stdio.h>

enum { MESSAGE_SIZE = 4096 };

Failure *failure(ErrorCode code, const char *format, ...)
{
    char message[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return TRITONSERVER_ErrorNew(code, message);
}

Failure *kiln_failure(kiln_status status, const kiln_error *error)
{
    /* A model that loaded is found bad at a run only for shapes that it cannot take. */
    const bool is_callers = status == KILN_BAD_USAGE || status == KILN_BAD_DATA || status == KILN_BAD_MODEL;
    return TRITONSERVER_ErrorNew(is_callers ? ERROR_INVALID_ARGUMENT : ERROR_INTERNAL, error->message);
}

void say(LogLevel level, const char *format, ...)
{
    char message[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    Failure *unlogged = TRITONSERVER_LogMessage(level, "kiln", 0, message);
    if (unlogged)
        TRITONSERVER_ErrorDelete(unlogged);
}

void log_failure(Failure *failed)
{
    if (!failed)
        return;
    say(LOG_ERROR, "%s", TRITONSERVER_ErrorMessage(failed));
    TRITONSERVER_ErrorDelete(failed);
}

static void pass_on(void *user, kiln_log_level level, const char *message)
{
    (void)user;
    static const LogLevel levels[] = {
        [KILN_LOG_ERROR] = LOG_ERROR, [KILN_LOG_WARNING] = LOG_WARNING, [KILN_LOG_INFO] = LOG_INFO};
    if (level != KILN_LOG_DEBUG)
        say(levels[level], "%s", message);
}

const kiln_reporter REPORTER = {.log = pass_on};

DataType triton_type(kiln_dtype type)
{
    static const DataType types[] = {
        [KILN_BOOL] = TYPE_BOOL,  [KILN_U8] = TYPE_UINT8, [KILN_U16] = TYPE_UINT16, [KILN_U32] = TYPE_UINT32,
        [KILN_U64] = TYPE_UINT64, [KILN_I8] = TYPE_INT8,  [KILN_I16] = TYPE_INT16,  [KILN_I32] = TYPE_INT32,
        [KILN_I64] = TYPE_INT64,  [KILN_F16] = TYPE_FP16, [KILN_F32] = TYPE_FP32,   [KILN_F64] = TYPE_FP64,
        [KILN_BF16] = TYPE_BF16};
    return type < sizeof types / sizeof *types ? types[type] : TYPE_INVALID;
}
