#include "servers/onnxruntime/host.h"

#include <stdarg.h>
#include <stdio.h>

const OrtApi *ort;
const OrtEpApi *ort_ep;
int ort_release;

enum { MESSAGE_SIZE = 4096 };

OrtStatus *failure(OrtErrorCode code, const char *format, ...)
{
    char message[MESSAGE_SIZE] = "kiln: ";
    const size_t start = strlen(message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + start, sizeof message - start, format, arguments);
    va_end(arguments);
    return ort->CreateStatus(code, message);
}

/* Never ORT_EP_FAIL, after which Python's session moves to the CPU for good. */
OrtStatus *kiln_failure(kiln_status status, const kiln_error *error)
{
    const bool is_callers = status == KILN_BAD_USAGE || status == KILN_BAD_DATA;
    return failure(is_callers ? ORT_INVALID_ARGUMENT : ORT_FAIL, "%s", error->message);
}

bool discard(OrtStatus *status)
{
    const bool has_failed = status != NULL;
    ort->ReleaseStatus(status);
    return has_failed;
}

void say(const OrtLogger *logger, OrtLoggingLevel level, const char *format, ...)
{
    char message[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    discard(ort->Logger_LogMessage(logger, level, message, "kiln", 0, "provider"));
}

static void pass_on(void *logger, kiln_log_level level, const char *message)
{
    static const OrtLoggingLevel levels[] = {[KILN_LOG_ERROR] = ORT_LOGGING_LEVEL_ERROR,
                                             [KILN_LOG_WARNING] = ORT_LOGGING_LEVEL_WARNING,
                                             [KILN_LOG_INFO] = ORT_LOGGING_LEVEL_INFO,
                                             [KILN_LOG_DEBUG] = ORT_LOGGING_LEVEL_VERBOSE};
    say(logger, levels[level], "%s", message);
}

kiln_reporter reporter_for(const OrtLogger *logger)
{
    return (kiln_reporter){.log = pass_on, .user = (void *)logger};
}

/* ---- Values. These questions fail only for a graph that is being edited, which a provider never sees. ---- */

const char *value_name(const OrtValueInfo *value)
{
    const char *name = "";
    if (value)
        discard(ort->GetValueInfoName(value, &name));
    return name;
}

bool is_constant(const OrtValueInfo *value)
{
    bool answer = false;
    discard(ort->ValueInfo_IsConstantInitializer(value, &answer));
    return answer;
}

bool is_default(const OrtValueInfo *value)
{
    bool answer = false;
    discard(ort->ValueInfo_IsOptionalGraphInput(value, &answer));
    return answer;
}

const OrtTensorTypeAndShapeInfo *value_tensor_type(const OrtValueInfo *value)
{
    const OrtTypeInfo *type = NULL;
    const OrtTensorTypeAndShapeInfo *tensor = NULL;
    ONNXType kind = ONNX_TYPE_UNKNOWN;
    if (discard(ort->GetValueInfoTypeInfo(value, &type)) || !type)
        return NULL;
    discard(ort->GetOnnxTypeFromTypeInfo(type, &kind));
    if (kind == ONNX_TYPE_TENSOR)
        discard(ort->CastTypeInfoToTensorInfo(type, &tensor));
    return tensor;
}

OrtStatus *node_reads(Scratch *scratch, const OrtNode *node, Values *reads)
{
    size_t input_count, capture_count;
    TRY(ort->Node_GetNumInputs(node, &input_count));
    TRY(ort->Node_GetNumImplicitInputs(node, &capture_count));
    reads->count = input_count + capture_count;
    ALLOCATE(scratch, reads->items, reads->count);
    TRY(ort->Node_GetInputs(node, reads->items, input_count));
    TRY(ort->Node_GetImplicitInputs(node, reads->items + input_count, capture_count));
    values_make_unique(reads);
    return NULL;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(value_name(*(const OrtValueInfo *const *)a), value_name(*(const OrtValueInfo *const *)b));
}

void values_make_unique(Values *values)
{
    qsort(values->items, values->count, sizeof *values->items, compare_names);
    const char *last = "";
    size_t kept = 0;
    for (size_t i = 0; i < values->count; i++) {
        const char *name = value_name(values->items[i]);
        if (strcmp(name, last) != 0)
            values->items[kept++] = values->items[i];
        last = name;
    }
    values->count = kept;
}

OrtStatus *copy_names(Scratch *scratch, const Values *values, Names *names)
{
    names->count = values->count;
    ALLOCATE(scratch, names->items, values->count);
    for (size_t i = 0; i < values->count; i++)
        OBTAIN(names->items[i], scratch_format(scratch, "%s", value_name(values->items[i])));
    return NULL;
}

size_t names_find(const Names *names, const char *name)
{
    size_t index = 0;
    while (index < names->count && strcmp(names->items[index], name) != 0)
        index++;
    return index;
}

bool names_contain(const Names *names, const char *name)
{
    return names_find(names, name) < names->count;
}

static OrtStatus *read_type(const OrtTensorTypeAndShapeInfo *info, int64_t *dims, kiln_tensor *tensor)
{
    ONNXTensorElementDataType type;
    size_t rank;
    TRY(ort->GetTensorElementType(info, &type));
    TRY(ort->GetDimensionsCount(info, &rank));
    if (rank > MOST_AXES)
        return failure(ORT_INVALID_ARGUMENT, "a tensor has %zu axes, and the most is %d", rank, MOST_AXES);
    *tensor = (kiln_tensor){(kiln_dtype)type, (int)rank, dims}; /* both number their types as ONNX does */
    return ort->GetDimensions(info, dims, rank);
}

OrtStatus *view_tensor(const OrtValue *value, int64_t dims[MOST_AXES], kiln_tensor *tensor)
{
    OrtTensorTypeAndShapeInfo *info;
    TRY(ort->GetTensorTypeAndShape(value, &info));
    OrtStatus *status = read_type(info, dims, tensor);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    TRY(status);
    return ort->GetTensorData(value, &tensor->data);
}
