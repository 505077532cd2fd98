/* The part of Triton's C interface that the back end uses, declared here so that building needs none of its headers.
 * The server provides these functions when it loads the back end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Null is success. Whoever gets one returns it or deletes it. */
typedef struct TRITONSERVER_Error Failure;
typedef struct TRITONSERVER_Message Message;
typedef struct TRITONBACKEND_Backend Backend;
typedef struct TRITONBACKEND_BackendAttribute BackendAttributes;
typedef struct TRITONBACKEND_Model ServerModel;
typedef struct TRITONBACKEND_ModelInstance ServerInstance;
typedef struct TRITONBACKEND_Request Request;
typedef struct TRITONBACKEND_Response Response;
typedef struct TRITONBACKEND_Input Input;
typedef struct TRITONBACKEND_Output Output;

typedef enum ErrorCode { ERROR_INTERNAL = 1, ERROR_INVALID_ARGUMENT = 3, ERROR_UNSUPPORTED = 5 } ErrorCode;
typedef enum LogLevel { LOG_INFO, LOG_WARNING, LOG_ERROR, LOG_VERBOSE } LogLevel;
typedef enum MemoryType { MEMORY_CPU, MEMORY_PINNED, MEMORY_GPU } MemoryType;
typedef enum InstanceKind { KIND_AUTO, KIND_CPU, KIND_GPU, KIND_MODEL } InstanceKind;
typedef enum DataType {
    TYPE_INVALID,
    TYPE_BOOL,
    TYPE_UINT8,
    TYPE_UINT16,
    TYPE_UINT32,
    TYPE_UINT64,
    TYPE_INT8,
    TYPE_INT16,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_FP16,
    TYPE_FP32,
    TYPE_FP64,
    TYPE_BYTES,
    TYPE_BF16,
} DataType;

enum { INTERFACE_MAJOR = 1, CONFIG_VERSION = 1, RELEASE_ALL = 1, RESPONSE_FINAL = 1 };

Failure *TRITONSERVER_ErrorNew(ErrorCode code, const char *message) __attribute__((returns_nonnull));
void TRITONSERVER_ErrorDelete(Failure *failure);
const char *TRITONSERVER_ErrorMessage(Failure *failure);
Failure *TRITONSERVER_LogMessage(LogLevel level, const char *file, int line, const char *message);
const char *TRITONSERVER_DataTypeString(DataType type);
Failure *TRITONSERVER_MessageNewFromSerializedJson(Message **message, const char *text, size_t size);
Failure *TRITONSERVER_MessageSerializeToJson(Message *message, const char **text, size_t *size);
Failure *TRITONSERVER_MessageDelete(Message *message);

Failure *TRITONBACKEND_ApiVersion(uint32_t *major, uint32_t *minor);
Failure *TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup(BackendAttributes *attributes, InstanceKind kind,
                                                                 uint64_t count, const uint64_t *gpus,
                                                                 uint64_t gpu_count);

Failure *TRITONBACKEND_ModelVersion(ServerModel *model, uint64_t *version);
Failure *TRITONBACKEND_ModelRepository(ServerModel *model, int *artifact_type, const char **folder);
Failure *TRITONBACKEND_ModelConfig(ServerModel *model, uint32_t version, Message **config);
Failure *TRITONBACKEND_ModelAutoCompleteConfig(ServerModel *model, bool *completes);
Failure *TRITONBACKEND_ModelSetConfig(ServerModel *model, uint32_t version, Message *config);
Failure *TRITONBACKEND_ModelState(ServerModel *model, void **state);
Failure *TRITONBACKEND_ModelSetState(ServerModel *model, void *state);

Failure *TRITONBACKEND_ModelInstanceKind(ServerInstance *instance, InstanceKind *kind);
Failure *TRITONBACKEND_ModelInstanceDeviceId(ServerInstance *instance, int32_t *gpu);
Failure *TRITONBACKEND_ModelInstanceModel(ServerInstance *instance, ServerModel **model);
Failure *TRITONBACKEND_ModelInstanceState(ServerInstance *instance, void **state);
Failure *TRITONBACKEND_ModelInstanceSetState(ServerInstance *instance, void *state);
/* Times are in nanoseconds, on the monotonic clock. */
Failure *TRITONBACKEND_ModelInstanceReportStatistics(ServerInstance *instance, Request *request, bool has_succeeded,
                                                     uint64_t start, uint64_t compute_start, uint64_t compute_end,
                                                     uint64_t end);
Failure *TRITONBACKEND_ModelInstanceReportBatchStatistics(ServerInstance *instance, uint64_t rows, uint64_t start,
                                                          uint64_t compute_start, uint64_t compute_end, uint64_t end);

Failure *TRITONBACKEND_RequestInput(Request *request, const char *name, Input **input);
Failure *TRITONBACKEND_RequestOutputCount(Request *request, uint32_t *count);
Failure *TRITONBACKEND_RequestOutputName(Request *request, uint32_t index, const char **name);
Failure *TRITONBACKEND_RequestRelease(Request *request, uint32_t flags);
Failure *TRITONBACKEND_InputProperties(Input *input, const char **name, DataType *type, const int64_t **dims,
                                       uint32_t *rank, uint64_t *bytes, uint32_t *buffer_count);
/* In this and in OutputBuffer, the memory's type and its GPU go in as a wish, and come out as they are. */
Failure *TRITONBACKEND_InputBuffer(Input *input, uint32_t index, const void **data, uint64_t *bytes, MemoryType *memory,
                                   int64_t *gpu);

Failure *TRITONBACKEND_ResponseNew(Response **response, Request *request);
Failure *TRITONBACKEND_ResponseOutput(Response *response, Output **output, const char *name, DataType type,
                                      const int64_t *dims, uint32_t rank);
Failure *TRITONBACKEND_OutputBuffer(Output *output, void **data, uint64_t bytes, MemoryType *memory, int64_t *gpu);
/* Takes the response, but not the failure. */
Failure *TRITONBACKEND_ResponseSend(Response *response, uint32_t flags, Failure *failure);
