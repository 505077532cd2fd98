/* What a plug-in for an inference server needs beside engines: to ask whether kiln can run a model, to turn the user's
 * data into data for a part of a model, and to hold and move tensors on a GPU with no CUDA toolkit. */
#ifndef KILN_SERVING_H
#define KILN_SERVING_H

#include "kiln/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Reads an ONNX file and plans it, without opening a GPU or running anything. KILN_OK means that kiln can run it.
 * KILN_BAD_DATA means that kiln has its operators and types, but could not plan it for the shapes of the options, in
 * which an extent that nothing gives is 1. Any other status is a refusal. To ask about a node, give a model of it. */
KILN_API kiln_status kiln_probe(const char *model, const kiln_options *options, kiln_error *err);

/* ---- Data ---- */

/* The tensors last until it returns. Returns false to stop, which gives KILN_CANCELLED. */
typedef bool kiln_batch_visitor(void *user, const kiln_tensor *inputs, int input_count);

/* Calls `visit` for each batch of the option "data", in the order and the types of the inputs of `model`. */
KILN_API kiln_status kiln_data_read(const char *model, const kiln_options *options, kiln_batch_visitor *visit,
                                    void *user, kiln_error *err);
/* Writes tensors in host memory as one batch: an .npz file that the option "data" takes. */
KILN_API kiln_status kiln_data_write(const char *path, const char *const *names, const kiln_tensor *tensors, int count,
                                     kiln_error *err);
/* The size of a tensor's data. */
KILN_API size_t kiln_tensor_bytes(const kiln_tensor *tensor);

/* ---- GPUs ---- */

/* A GPU's primary context, which engines and the CUDA runtime use too, and a stream. Threads may share it. */
typedef struct kiln_gpu kiln_gpu;

typedef enum kiln_memory { KILN_DEVICE_MEMORY, KILN_PINNED_MEMORY } kiln_memory;
typedef enum kiln_direction { KILN_HOST_TO_DEVICE, KILN_DEVICE_TO_HOST, KILN_DEVICE_TO_DEVICE } kiln_direction;

/* Zero if there is no driver. */
KILN_API int kiln_gpu_count(void);
KILN_API kiln_status kiln_gpu_open(int ordinal, kiln_gpu **gpu, kiln_error *err);
/* Free its memory first. */
KILN_API void kiln_gpu_close(kiln_gpu *gpu);
/* Such as "NVIDIA H100 80GB HBM3". */
KILN_API const char *kiln_gpu_name(const kiln_gpu *gpu);
/* A CUstream that does not wait for CUDA's default stream. */
KILN_API void *kiln_gpu_stream(const kiln_gpu *gpu);

/* Aligned so that a context uses it where it lies. */
KILN_API kiln_status kiln_gpu_allocate(kiln_gpu *gpu, kiln_memory kind, size_t bytes, void **address, kiln_error *err);
KILN_API void kiln_gpu_free(kiln_gpu *gpu, kiln_memory kind, void *address);

/* Queues a copy on any stream of the GPU. */
KILN_API kiln_status kiln_gpu_copy(kiln_gpu *gpu, kiln_direction direction, void *to, const void *from, size_t bytes,
                                   void *stream, kiln_error *err);
KILN_API kiln_status kiln_gpu_wait(kiln_gpu *gpu, void *stream, kiln_error *err);

#ifdef __cplusplus
}
#endif
#endif
