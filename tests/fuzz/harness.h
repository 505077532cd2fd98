/* What the fuzz targets share. Each defines fuzz(), and runs from the root of the checkout. */
#pragma once

#include "base/containers.h"
#include "base/file.h"
#include "kiln/kiln.h"

/* The arena goes afterwards. What it raises or returns is a refusal, which is fine unless it is KILN_INTERNAL. */
Status fuzz(Arena *arena, Bytes input, Error *err);

/* A path in a folder of this process's own, and the same with the input in it. */
const char *scratch_path(Arena *arena, const char *name);
const char *saved_as(Arena *arena, const char *name, Bytes input);
/* For one thread of the CPU, with limits that keep each input quick. */
kiln_options *small_options(Arena *arena);
/* Aborts on KILN_INTERNAL, and otherwise gives the status. */
Status tolerate(Status status, const Error *err);
/* Plans the model for a GPU, and runs it on the CPU. */
Status plan_and_run(Arena *arena, Bytes model, Error *err);

#define SMALL_MODEL "tests/fixtures/small.onnx"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
