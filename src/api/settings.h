/* The options, parsed. */
#pragma once

#include "data/photo.h"
#include "engine/engine.h"
#include "kiln/options.h"
#include "measure/limits.h"
#include "measure/timing.h"
#include "precision/quantize.h"

typedef struct NamedShape {
    const char *name; /* empty for a model's only input */
    Shape shape;
} NamedShape;

typedef VEC(NamedShape) NamedShapes;

typedef enum DeviceKind { ANY_DEVICE, CPU_DEVICE, CUDA_DEVICE } DeviceKind;

typedef enum WeightScales { PER_CHANNEL, PER_TENSOR } WeightScales;

typedef struct kiln_options {
    Arena *arena;
    Reporter reporter;

    DeviceKind device;
    int ordinal, threads;
    const char *target, *route, *debug_dir, *timing_cache;
    NamedShapes shapes, min_shapes, opt_shapes, max_shapes;

    const char *data, *validate, *reference;
    PhotoOptions photo;
    bool takes_frames;
    Limits limits;

    DType precision, rest; /* KILN_NO_TYPE if not given */
    bool wants_tf32;
    const char *recipe;
    Quantization quantization;
    WeightScales weight_scales;
    const char *int8_option; /* the last given of those that need INT8 */
    bool checks_tensorrt;

    TimingOptions timing;
} Settings;

/* `options`, or the defaults if that is null. */
Settings settings_or_defaults(const kiln_options *options);

/* Reads "name:1x3x224x224,other:...". */
Status shapes_parse(Arena *arena, const char *text, NamedShapes *shapes, Error *err);

/* Every public call goes through this: it guards `work`, and lets `err` be null. */
Status public_call(Status (*work)(void *state, Error *err), void *state, Error *err);
