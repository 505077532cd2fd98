/* Running a model inside your own program. */
#ifndef KILN_RUNTIME_H
#define KILN_RUNTIME_H

#include <stddef.h>

#include "kiln/options.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A model on a device. It is read-only, and any number of threads may share it. */
typedef struct kiln_engine kiln_engine;
/* What one run at a time needs. Give each thread its own, and destroy them all before their engine. */
typedef struct kiln_context kiln_context;

/* An input or an output. Its engine owns it, and later releases may add fields at the end. */
typedef struct kiln_port {
    const char *name;
    kiln_dtype type;
    int rank;            /* -1 if the model does not say */
    const int64_t *dims; /* -1 for an extent that is not fixed */
    /* Of an input of known rank: the range that the engine was built for. Otherwise null. */
    const int64_t *min_dims, *opt_dims, *max_dims;
} kiln_port;

/* An input that each context keeps, and that an output replaces after every run. Its engine owns this, and later
 * releases may add fields at the end. */
typedef struct kiln_state {
    const kiln_port *input;
    const char *output;
    int axis;         /* along which it grows, or -1 */
    int64_t capacity; /* of that axis; zero for no limit */
} kiln_state;

/* Dense and row-major. */
typedef struct kiln_tensor {
    kiln_dtype type;
    int rank;
    const int64_t *dims;
    const void *data; /* aligned to the size of an element */
} kiln_tensor;

/* ---- Engines ---- */

/* `path` is an engine or an ONNX file, which is copied, as is its external data. Takes notice of the same options as
 * the job "run". */
KILN_API kiln_status kiln_engine_load(const char *path, const kiln_options *options, kiln_engine **engine,
                                      kiln_error *err);
/* The same from the bytes of such a file, which are copied. */
KILN_API kiln_status kiln_engine_load_bytes(const void *bytes, size_t size, const kiln_options *options,
                                            kiln_engine **engine, kiln_error *err);
KILN_API void kiln_engine_destroy(kiln_engine *engine);

/* For people, such as "cuda:0 (NVIDIA H100 80GB HBM3)". */
KILN_API const char *kiln_engine_device(const kiln_engine *engine);
/* CUDA's number for its GPU, or -1 on the CPU. */
KILN_API int kiln_engine_gpu(const kiln_engine *engine);

KILN_API int kiln_engine_input_count(const kiln_engine *engine);
KILN_API int kiln_engine_output_count(const kiln_engine *engine);
/* Null if there is none at that index. */
KILN_API const kiln_port *kiln_engine_input(const kiln_engine *engine, int index);
KILN_API const kiln_port *kiln_engine_output(const kiln_engine *engine, int index);

/* The inputs that have a default. In a call they may follow the others, in this order. Those that are left off the end,
 * or whose `type` is KILN_NO_TYPE, keep their defaults. */
KILN_API int kiln_engine_optional_input_count(const kiln_engine *engine);
KILN_API const kiln_port *kiln_engine_optional_input(const kiln_engine *engine, int index);

/* What the option "state" names. These are not among the engine's inputs and outputs. */
KILN_API int kiln_engine_state_count(const kiln_engine *engine);
KILN_API const kiln_state *kiln_engine_state(const kiln_engine *engine, int index);

/* ---- Contexts. Each call on one fails with KILN_BAD_USAGE if another is under way. ---- */

KILN_API kiln_status kiln_context_create(kiln_engine *engine, kiln_context **context, kiln_error *err);
/* Waits for its work first. */
KILN_API void kiln_context_destroy(kiln_context *context);

/* Runs one batch in host memory and waits for it. The inputs have the order and the types of the engine's. `*outputs`
 * gets one tensor for each of its outputs, valid until the context's next run. */
KILN_API kiln_status kiln_context_run(kiln_context *context, const kiln_tensor *inputs, int input_count,
                                      const kiln_tensor **outputs, kiln_error *err);

/* Plans, compiles and allocates for the shapes of `inputs`, so that the first real run is as quick as the rest. It runs
 * the model, on random data for each input whose `data` is null. The state is left as it was. */
KILN_API kiln_status kiln_context_warm_up(kiln_context *context, const kiln_tensor *inputs, int input_count,
                                          kiln_error *err);

/* ---- State. Each context has its own, which starts as zeros, or empty if it grows. A run that fails leaves it as it
 * was. These take and give host memory, and first wait for the context's work. ---- */

KILN_API kiln_status kiln_context_set_state(kiln_context *context, int index, const kiln_tensor *value,
                                            kiln_error *err);
/* `*value` is valid until the context next reads a state. */
KILN_API kiln_status kiln_context_read_state(kiln_context *context, int index, const kiln_tensor **value,
                                             kiln_error *err);
/* Every state goes back to its start. */
KILN_API kiln_status kiln_context_reset_state(kiln_context *context, kiln_error *err);
/* Every state that grows keeps its first `length` places. If one has fewer, none changes. */
KILN_API kiln_status kiln_context_truncate_state(kiln_context *context, int64_t length, kiln_error *err);

/* ---- Running in your own memory, on your own stream ---- */

enum {
    KILN_CALL_HOST = 1,     /* the tensors are in host memory, and are copied on the stream */
    KILN_CALL_NO_GRAPH = 2, /* launch each kernel, instead of one CUDA graph */
};

/* The library owns this, and may add fields at the end. */
typedef struct kiln_kernel_time {
    const char *kind, *precision; /* as `inspect` gives them */
    const char *const *nodes;     /* the ONNX nodes that it covers */
    int node_count;
    double milliseconds;
    const char *family, *tactic; /* as `inspect` gives them */
} kiln_kernel_time;

typedef struct kiln_call {
    const kiln_tensor *inputs; /* in the memory of the engine's device */
    int input_count;
    unsigned flags;
    /* Called once for each output, when its shape is known. Returns room for it, or null to give up. Room that overlaps
     * another tensor of the call, or is read-only host memory, fails the call with KILN_BAD_USAGE. */
    void *(*place_output)(void *user, int index, const kiln_tensor *output);
    /* If set, each kernel is timed on its own and reported, and the call waits. */
    void (*profile)(void *user, const kiln_kernel_time *kernel);
    void *user;
    /* A CUstream or cudaStream_t; null for the context's own. CUDA's default stream is CU_STREAM_LEGACY. */
    void *stream;
} kiln_call;

/* Queues one batch. It waits only where data decides a shape, and on the CPU. The tensors must stay as they are until
 * the stream has done the work. Those aligned to 256 bytes (16 on the CPU) are used where they lie, and others are
 * copied. A context's calls run in order, whatever their streams. */
KILN_API kiln_status kiln_context_enqueue(kiln_context *context, const kiln_call *call, kiln_error *err);
/* Waits for all that the context has queued. On a GPU, an index out of range in queued work fails this function, or
 * else the first call after that work has run, with KILN_BAD_DATA. The context can be used again. */
KILN_API kiln_status kiln_context_wait(kiln_context *context, kiln_error *err);
/* Pinned host memory that lasts as long as the context. With KILN_CALL_HOST, only copies from and to such memory leave
 * the caller free, and overlap other contexts' work. */
KILN_API kiln_status kiln_context_pin(kiln_context *context, size_t bytes, void **address, kiln_error *err);

#ifdef __cplusplus
}
#endif
#endif
