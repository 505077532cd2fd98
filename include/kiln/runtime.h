/* Running a model inside your own program. */
#ifndef KILN_RUNTIME_H
#define KILN_RUNTIME_H

#include "kiln/options.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A model on a device. Any number of threads may share it. */
typedef struct kiln_engine kiln_engine;
/* What one run at a time needs. Give each thread its own, and destroy them all before their engine. */
typedef struct kiln_context kiln_context;

/* An input or an output. Its engine owns it, and later releases may add fields at the end. */
typedef struct kiln_port {
    const char *name;
    kiln_dtype type;
    int rank;            /* -1 if the model does not say */
    const int64_t *dims; /* -1 for an extent that is not fixed */
} kiln_port;

/* Dense and row-major, in host memory. */
typedef struct kiln_tensor {
    kiln_dtype type;
    int rank;
    const int64_t *dims;
    const void *data; /* aligned to the size of an element */
} kiln_tensor;

/* `path` is an engine or an ONNX file. Takes notice of the same options as the job "run". */
KILN_API kiln_status kiln_engine_load(const char *path, const kiln_options *options, kiln_engine **engine,
                                      kiln_error *err);
KILN_API void kiln_engine_destroy(kiln_engine *engine);

/* For people, such as "cuda:0 (NVIDIA H100 80GB HBM3)". */
KILN_API const char *kiln_engine_device(const kiln_engine *engine);

KILN_API int kiln_engine_input_count(const kiln_engine *engine);
KILN_API int kiln_engine_output_count(const kiln_engine *engine);
/* Null if there is none at that index. */
KILN_API const kiln_port *kiln_engine_input(const kiln_engine *engine, int index);
KILN_API const kiln_port *kiln_engine_output(const kiln_engine *engine, int index);

KILN_API kiln_status kiln_context_create(kiln_engine *engine, kiln_context **context, kiln_error *err);
KILN_API void kiln_context_destroy(kiln_context *context);

/* Runs one batch and waits for it. The inputs have the order and the types of the engine's. `*outputs` gets one tensor
 * for each of its outputs, valid until the context's next run. Fails with KILN_BAD_USAGE if the context is in use. */
KILN_API kiln_status kiln_context_run(kiln_context *context, const kiln_tensor *inputs, int input_count,
                                      const kiln_tensor **outputs, kiln_error *err);

#ifdef __cplusplus
}
#endif
#endif
