/* ONNX Runtime as the provider sees it: its functions, its statuses, its log, and the values of its graphs. */
#pragma once

#include <onnxruntime_c_api.h>

#include "servers/failing.h"

/* The provider uses nothing newer than the interface of 1.23, whichever headers it is built with. */
enum { INTERFACE_VERSION = 23 };

extern const OrtApi *ort;
extern const OrtEpApi *ort_ep;
/* Of the running ONNX Runtime: 23 for 1.23. */
extern int ort_release;

/* Returns from the calling function if `call` fails. */
#define TRY(call)                           \
    do {                                    \
        OrtStatus *status_of_call = (call); \
        if (status_of_call)                 \
            return status_of_call;          \
    } while (0)

/* Fills in the `items` and `count` of a list, from a pair of ONNX Runtime's functions. */
#define READ_LIST(scratch, list, owner, get_count, get_items)   \
    do {                                                        \
        TRY(ort->get_count(owner, &(list).count));              \
        ALLOCATE(scratch, (list).items, (list).count);          \
        TRY(ort->get_items(owner, (list).items, (list).count)); \
    } while (0)

OrtStatus *failure(OrtErrorCode code, const char *format, ...) __attribute__((format(printf, 2, 3), returns_nonnull));
OrtStatus *kiln_failure(kiln_status status, const kiln_error *error) __attribute__((returns_nonnull));
/* Releases a status, and tells whether it was a failure. */
bool discard(OrtStatus *status);

void say(const OrtLogger *logger, OrtLoggingLevel level, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* Sends kiln's messages to the logger. */
kiln_reporter reporter_for(const OrtLogger *logger);

/* ---- Values ---- */

typedef struct Values {
    const OrtValueInfo **items; /* null for an optional one that a node leaves out */
    size_t count;
} Values;

typedef struct Nodes {
    const OrtNode **items;
    size_t count;
} Nodes;

const char *value_name(const OrtValueInfo *value);
bool is_constant(const OrtValueInfo *value);
/* An initializer that a run may replace. */
bool is_default(const OrtValueInfo *value);
/* Null unless it is known to be a tensor. */
const OrtTensorTypeAndShapeInfo *value_tensor_type(const OrtValueInfo *value);
/* A node's inputs, and what its nested graphs capture, with no nulls. */
OrtStatus *node_reads(Scratch *scratch, const OrtNode *node, Values *reads);
/* Drops nulls and repeats, and sorts the rest by name. */
void values_make_unique(Values *values);

typedef struct Names {
    const char **items;
    size_t count;
} Names;

OrtStatus *copy_names(Scratch *scratch, const Values *values, Names *names);
/* Its index, or the count if it is not there. */
size_t names_find(const Names *names, const char *name);
bool names_contain(const Names *names, const char *name);

enum { MOST_AXES = 16 };

/* Describes a tensor, wherever it lies. Its shape is kept in `dims`. */
OrtStatus *view_tensor(const OrtValue *value, int64_t dims[MOST_AXES], kiln_tensor *tensor);
