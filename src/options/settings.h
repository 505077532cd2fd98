/* The options, parsed. */
#pragma once

#include "data/photo.h"
#include "engine/engine.h"
#include "kiln/options.h"
#include "measure/limits.h"
#include "measure/timing.h"
#include "precision/precision.h"
#include "precision/quantize/quantize.h"
#include "tune/routes.h"

typedef struct NamedShape {
    const char *name; /* empty for a model's only input */
    Shape shape;
} NamedShape;

typedef VEC(NamedShape) NamedShapes;

typedef enum DeviceKind { ANY_DEVICE, CPU_DEVICE, CUDA_DEVICE } DeviceKind;

typedef enum WeightScales { PER_CHANNEL, PER_TENSOR } WeightScales;

typedef struct TuningSettings {
    const char *routes, *routes_file, *cache;
    SearchKind search;
    bool continues, is_dry, keeps_engines;
    double trial_seconds, trial_limit;
} TuningSettings;

typedef struct Assignment {
    const kiln_option_info *option;
    const char *value;
} Assignment;

typedef struct kiln_options {
    Arena *arena;
    Reporter reporter;

    DeviceKind device;
    int ordinal, threads, seed;
    const char *target, *route, *debug_dir, *timing_cache;
    int64_t most_workspace;
    bool never_compiles, ignores_kernels, allows_placeholder_scales;
    Bounds bounds;
    Names plugins;
    Names states; /* each is INPUT=OUTPUT */
    NamedShapes shapes, min_shapes, opt_shapes, max_shapes;

    const char *data, *validate, *reference, *new_weights;
    PhotoOptions photo;
    bool takes_frames;
    Limits limits;

    PrecisionOptions lowering; /* those that an option sets directly; its types are KILN_NO_TYPE if not given */
    bool wants_tf32, mixes;
    Names precisions; /* for choose to try */
    WeightScales weight_scales;
    double time_limit, build_seconds;
    const char *saved_recipe, *page;
    bool checks_tensorrt, compares_layers, shows_outputs;
    TimingOptions timing;
    TuningSettings tuning;
    Names configs;         /* the files that options were read from */
    VEC(Assignment) given; /* in order */
} Settings;

/* `options`, or the defaults if that is null. */
Settings settings_or_defaults(const kiln_options *options);

/* As kiln_options_set, but it may raise. */
Status settings_assign(Settings *settings, const char *name, const char *value, Error *err);
bool was_given(const Settings *settings, const char *name);
/* The name of the last option that was given of those under one heading, or null. */
const char *given_in_group(const Settings *settings, const char *group);
bool option_names_a_file(const kiln_option_info *option);
