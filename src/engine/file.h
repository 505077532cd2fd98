/* The engine file, which docs/engine-format.md specifies. Errors name the file. */
#pragma once

#include <jansson.h>

#include "onnx/onnx.h"

typedef struct EngineFile {
    Model *model;   /* the lowered graph, with its weights */
    json_t *record; /* an object: route, precision, shape range, target and check. It must hold no time or path. */
    Bytes kernels;  /* a cache that a reader may drop; may be empty */
} EngineFile;

/* Tells an engine from ONNX by its first bytes. */
bool engine_file_is_engine(Bytes contents);

/* Checks every byte. All of the result, the record too, belongs to `arena`; the weights stay mapped. */
Status engine_file_read(Arena *arena, const ModelFile *stored, EngineFile *file, Error *err);

/* Whole or not at all. The same contents give the same bytes. */
Status engine_file_write(Arena *arena, const EngineFile *file, const char *path, Error *err);
