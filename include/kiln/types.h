/* The vocabulary of every kiln call: statuses, errors, element types, messages and progress. */
#ifndef KILN_TYPES_H
#define KILN_TYPES_H

#include <stdbool.h>
#include <stdint.h>

#define KILN_API __attribute__((visibility("default")))

typedef enum kiln_status {
    KILN_OK = 0,
    KILN_BAD_USAGE = 1,     /* an option or argument is wrong */
    KILN_BAD_MODEL = 2,     /* a model or engine is damaged or invalid */
    KILN_BAD_DATA = 3,      /* input data is damaged, or does not fit the model */
    KILN_UNSUPPORTED = 4,   /* valid, but not something that kiln does */
    KILN_IO_FAILED = 5,     /* a file could not be read or written */
    KILN_NO_MEMORY = 6,     /* on the host or on the device */
    KILN_DEVICE_FAILED = 7, /* no driver, no compiler, or a fault on the GPU */
    KILN_CHECK_MISSED = 8,  /* the work was done, but missed an accuracy limit */
    KILN_CANCELLED = 9,     /* the progress callback asked to stop */
    KILN_INTERNAL = 10,     /* a fault in kiln itself */
} kiln_status;

/* Owned by the caller, and filled in by a call that fails. */
typedef struct kiln_error {
    char message[2048];
} kiln_error;

/* Numbered as in ONNX. In memory a 4-bit element takes a whole byte. */
typedef enum kiln_dtype {
    KILN_NO_TYPE = 0,
    KILN_F32 = 1,
    KILN_U8 = 2,
    KILN_I8 = 3,
    KILN_U16 = 4,
    KILN_I16 = 5,
    KILN_I32 = 6,
    KILN_I64 = 7,
    KILN_BOOL = 9,
    KILN_F16 = 10,
    KILN_F64 = 11,
    KILN_U32 = 12,
    KILN_U64 = 13,
    KILN_BF16 = 16,
    KILN_E4M3 = 17,
    KILN_E5M2 = 19,
    KILN_U4 = 21,
    KILN_I4 = 22,
} kiln_dtype;

typedef enum kiln_log_level { KILN_LOG_ERROR, KILN_LOG_WARNING, KILN_LOG_INFO, KILN_LOG_DEBUG } kiln_log_level;

/* Where messages and progress go. Either callback may be null; `progress` returns false to cancel. */
typedef struct kiln_reporter {
    void (*log)(void *user, kiln_log_level level, const char *message);
    bool (*progress)(void *user, const char *task, int64_t done, int64_t total);
    void *user;
} kiln_reporter;

#endif
