#include "jobs/source.h"

#include <string.h>

#include "base/json.h"
#include "base/read_files.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "data/inputs.h"
#include "jobs/frames.h"
#include "jobs/preparation.h"
#include "jobs/slow_paths.h"
#include "jobs/state.h"
#include "onnx/onnx.h"
#include "ops/custom.h"
#include "precision/quantize/scales.h"

/* ---- Shapes ---- */

json_t *describe_shapes(const Model *model, const Shape *shapes)
{
    json_t *described = json_object();
    for (int i = 0; i < model->graph->inputs.count; i++)
        json_object_set_new_nocheck(described, model->graph->inputs.items[i]->name, json_shape(&shapes[i]));
    return described;
}

static bool names_input(const NamedShape *named, const Values *inputs, int index)
{
    return *named->name ? name_matches(named->name, inputs->items[index]->name) : inputs->count == 1;
}

/* An input's own name wins over a pattern, and otherwise the last does. Null if none is for it. */
static const NamedShape *given_for(const NamedShapes *given, const Values *inputs, int index)
{
    const NamedShape *exact = NULL, *matching = NULL;
    for (const NamedShape *named = given->items; named < given->items + given->count; named++) {
        if (!strcmp(named->name, inputs->items[index]->name))
            exact = named;
        else if (names_input(named, inputs, index))
            matching = named;
    }
    return exact ? exact : matching;
}

static Status check_name(const Source *source, const NamedShape *named, Error *err)
{
    const Values *inputs = &source->model->graph->inputs;
    Text names = text_create(source->arena);
    for (int i = 0; i < inputs->count; i++) {
        if (names_input(named, inputs, i))
            return KILN_OK;
        text_format(&names, "%s\"%s\"", i ? ", " : "", inputs->items[i]->name);
    }
    return fail(err, KILN_BAD_USAGE, "a shape is given for \"%s\", but the inputs of %s are %s", named->name,
                source->model->path, names.chars);
}

/* A shape that is not known has rank -1. */
static Status read_given(const Source *source, const NamedShapes *given, Shape *shapes, Error *err)
{
    const Values *inputs = &source->model->graph->inputs;
    for (int i = 0; i < given->count; i++)
        TRY(check_name(source, &given->items[i], err));
    for (int i = 0; i < inputs->count; i++) {
        const NamedShape *named = given_for(given, inputs, i);
        shapes[i].rank = -1;
        if (!named)
            continue;
        const DeclaredShape *declared = &inputs->items[i]->declared;
        if (declared->has_rank && declared->shape.rank != named->shape.rank)
            return fail(err, KILN_BAD_USAGE, "the shape %s does not suit \"%s\", which is %s",
                        shape_text(&named->shape).chars, inputs->items[i]->name, declared_shape_text(declared).chars);
        const int64_t *dims = named->shape.dims;
        const bool is_in_planes = source->record && source->settings->takes_frames &&
                                  inputs->items[i]->type == KILN_U8 && named->shape.rank == 4 &&
                                  dims[3] != declared->shape.dims[3];
        shapes[i] = is_in_planes ? SHAPE(dims[0], dims[2], dims[3], dims[1]) : named->shape;
    }
    return KILN_OK;
}

static Shape recorded_shape(const Source *source, const char *which, const char *input)
{
    const json_t *list = json_object_get(json_object_get(json_object_get(source->record, "shapes"), which), input);
    Shape shape = {list && json_array_size(list) <= MAX_MODEL_RANK ? (int64_t)json_array_size(list) : -1};
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = json_integer_value(json_array_get(list, axis));
    return shape_is_valid(&shape) ? shape : (Shape){-1};
}

static Shape first_known(Shape a, Shape b)
{
    return a.rank >= 0 ? a : b;
}

static Shape smallest_declared(Source *source, const Value *input)
{
    Shape shape = input->declared.shape;
    source->has_open_shapes |= !input->declared.has_rank;
    for (int axis = 0; axis < shape.rank; axis++) {
        source->has_open_shapes |= shape.dims[axis] < 0;
        shape.dims[axis] = shape.dims[axis] < 0 ? 1 : shape.dims[axis];
    }
    return shape;
}

static Status resolve_shapes(Source *source, Error *err)
{
    const Settings *settings = source->settings;
    const Values *inputs = &source->model->graph->inputs;
    Shape *min = NEW_ARRAY(source->arena, Shape, 4 * (size_t)inputs->count), *opt = min + inputs->count,
          *max = opt + inputs->count, *all = max + inputs->count;
    TRY(read_given(source, &settings->min_shapes, min, err));
    TRY(read_given(source, &settings->opt_shapes, opt, err));
    TRY(read_given(source, &settings->max_shapes, max, err));
    TRY(read_given(source, &settings->shapes, all, err));
    for (int i = 0; i < inputs->count; i++) {
        const char *name = inputs->items[i]->name;
        opt[i] = first_known(first_known(opt[i], all[i]),
                             first_known(max[i], first_known(min[i], recorded_shape(source, "opt", name))));
        if (opt[i].rank < 0)
            opt[i] = smallest_declared(source, inputs->items[i]);
        const Shape low = first_known(min[i], opt[i]), high = first_known(max[i], opt[i]);
        bool is_ordered = low.rank == opt[i].rank && high.rank == opt[i].rank && shape_is_valid(&high);
        for (int axis = 0; axis < low.rank; axis++)
            is_ordered &= low.dims[axis] <= opt[i].dims[axis] && opt[i].dims[axis] <= high.dims[axis];
        if (!is_ordered)
            return fail(err, KILN_BAD_USAGE,
                        "the shapes of \"%s\" must rise from min to opt to max, but are %s, %s and %s", name,
                        shape_text(&low).chars, shape_text(&opt[i]).chars, shape_text(&high).chars);
        min[i] = first_known(first_known(min[i], recorded_shape(source, "min", name)), low);
        max[i] = first_known(first_known(max[i], recorded_shape(source, "max", name)), high);
    }
    source->options.shapes = (ShapeRange){min, opt, max};
    source->options.warns_outside_range = source->record ? json_is_true(json_object_get(source->record, "has_range"))
                                                         : settings->min_shapes.count || settings->max_shapes.count;
    return source->record ? KILN_OK : model_fit_shapes(source->model, &source->options.shapes, err);
}

/* Only --max-shapes sets a capacity, now or when the engine was built. */
static Status resolve_state(Source *source, Error *err)
{
    const Settings *settings = source->settings;
    Model *model = source->model;
    TRY(choose_state(model, &settings->states, source->record, err));
    if (!model->states.count)
        return KILN_OK;
    const Values *inputs = &model->graph->inputs;
    Shape *min = NEW_ARRAY(source->arena, Shape, 2 * (size_t)inputs->count), *max = min + inputs->count;
    TRY(read_given(source, &settings->min_shapes, min, err));
    TRY(read_given(source, &settings->max_shapes, max, err));
    const bool takes_recorded_range = settings->states.count && source->record && source->options.warns_outside_range;
    for (StatePair *pair = model->states.items; pair < model->states.items + model->states.count; pair++) {
        const int i = values_find(inputs, pair->input);
        if (takes_recorded_range)
            bound_state(pair, &source->options.shapes.min[i], &source->options.shapes.max[i]);
        else
            bound_state(pair, &min[i], &max[i]);
    }
    return KILN_OK;
}

Status advise_on_shapes(const Source *source, Status status, Error *err)
{
    return source->has_open_shapes && status == KILN_BAD_MODEL
               ? add_context(err, status, "with every dynamic extent taken as 1 (give --shapes)")
               : status;
}

/* ---- Opening ---- */

static bool uses_gpu(Source *source)
{
    const Settings *settings = source->settings;
    if (settings->device != ANY_DEVICE || settings->target)
        return settings->device == CUDA_DEVICE;
    Error why_not;
    if (cuda_find_gpu(&why_not) == KILN_OK)
        return true;
    source->why_no_gpu = arena_string(source->arena, why_not.message);
    return false;
}

static Status choose_device(Source *source, Error *err)
{
    const Settings *settings = source->settings;
    DeviceOptions *device = &source->options.device;
    source->options.backend = uses_gpu(source) ? &cuda_backend : &cpu_backend;
    source->options.seed = settings->seed;
    *device = (DeviceOptions){settings->ordinal,
                              settings->threads,
                              .reporter = settings->reporter,
                              .timing_cache = settings->timing_cache,
                              .most_workspace = settings->most_workspace,
                              .never_compiles = settings->never_compiles};
    const char *recorded = json_string_value(json_object_get(source->record, "route"));
    if (route_parse(&device->route, recorded ? recorded : "", err) != KILN_OK)
        return add_context(err, KILN_UNSUPPORTED, "%s was built by a later kiln", source->model->path);
    TRY(route_parse(&device->route, settings->wants_tf32 ? "-tf32=on" : "", err));
    TRY(route_parse(&device->route, settings->route, err));
    if (!settings->debug_dir)
        return KILN_OK;
    device->debug_dir = arena_string(source->arena, settings->debug_dir);
    return folder_create(source->arena, device->debug_dir, err);
}

bool is_saved_outputs(const char *reference)
{
    if (!file_exists(reference))
        return strchr(reference, ':');
    const char *dot = strrchr(reference, '.');
    return is_folder(reference) || (dot && (!strcmp(dot, ".json") || !strcmp(dot, ".npz")));
}

Status source_open(Arena *arena, const char *path, const Settings *settings, Source *source, Error *err)
{
    ModelFile file = {path, .is_on_disk = true, settings->bounds};
    TRY(file_map(arena, path, &file.contents, err));
    return source_read(arena, &file, settings, source, err);
}

Status source_load(Arena *arena, const char *path, const Settings *settings, Source *source, Error *err)
{
    ModelFile file = {path, .is_on_disk = true, settings->bounds, .is_copy = true};
    TRY(file_map_copy(arena, path, &file.contents, err));
    return source_read(arena, &file, settings, source, err);
}

Status source_read(Arena *arena, const ModelFile *file, const Settings *settings, Source *source, Error *err)
{
    *source = (Source){arena, settings};
    if (engine_file_is_engine(file->contents)) {
        EngineFile read;
        TRY(engine_file_read(arena, file, &read, err));
        *source =
            (Source){arena, settings, read.model, read.record, settings->ignores_kernels ? (Bytes){0} : read.kernels};
    } else {
        TRY(onnx_read(arena, file, &source->model, err));
    }
    void (*const add_file)(const char *) = file->is_copy ? read_files_add : read_files_add_mapped;
    if (file->is_on_disk)
        add_file(file->name);
    for (int i = 0; i < source->model->data_files.count; i++)
        add_file(source->model->data_files.items[i]);
    TRY(ops_bind_plugins(source->model, &settings->plugins, err));
    TRY(add_context(err, model_check(source->model, err), "%s", file->name));
    TRY(choose_device(source, err));
    TRY(resolve_shapes(source, err));
    TRY(resolve_state(source, err));
    choose_preparation(source, file);
    if (!settings->takes_frames)
        return KILN_OK;
    if (!source->record) {
        TRY(require_scaling(source, err));
        TRY(take_frames(source->model, &source->photo, &source->options.shapes, err));
    }
    source->photo.bgr &= !takes_bytes(source->model); /* the model turns them round */
    return KILN_OK;
}

/* ---- Data ---- */

void source_list_data(Arena *arena, const Source *source, const char *path)
{
    (void)inputs_list(arena, source->model, path, &source->photo, &(BatchSource){0}, &(Error){0});
}

static void announce_left_out(Source *source, const char *path, const BatchSource *files)
{
    enum { MOST_NAMED = 5 };
    const Names *others = &files->left_out;
    if (!others->count || table_get_name(&source->announced, path))
        return;
    table_set_name(source->arena, &source->announced, path, source);
    Text names = text_create(source->arena);
    for (int i = 0; i < min_i64(others->count, MOST_NAMED); i++)
        text_format(&names, "%s%s", i ? ", " : "", others->items[i]);
    report(&source->settings->reporter, KILN_LOG_WARNING, "the data is %d %s; this leaves out %d more: %s%s",
           files->folders.items->paths.count, files->folders.items->has_photos ? "photo(s)" : "file(s) of arrays",
           others->count, names.chars, others->count > MOST_NAMED ? ", ..." : "");
}

static Status check_photos(Source *source, const BatchSource *files, Error *err)
{
    for (const Folder *folder = files->folders.items; folder < files->folders.items + files->folders.count; folder++) {
        if (!folder->has_photos)
            continue;
        if (!folder->photo.scaling)
            return require_scaling(source, err);
        if (source->photo_config && !source->photos_read)
            report(&source->settings->reporter, KILN_LOG_INFO, "Photos are prepared as %s says", source->photo_config);
        source->photos_read = &folder->photo;
    }
    return KILN_OK;
}

/* A raw file has no header, so its size is the only check that it holds what the user thinks. */
static Status bound_raw_files(const Source *source, BatchSource *files, Error *err)
{
    const int count = source->model->graph->inputs.count;
    Shape *smallest = NEW_ARRAY(source->arena, Shape, 2 * (size_t)count), *largest = smallest + count;
    TRY(read_given(source, &source->settings->shapes, smallest, err));
    for (int i = 0; i < count; i++) {
        largest[i] = smallest[i];
        if (smallest[i].rank < 0 && !source->has_open_shapes) {
            smallest[i] = source->options.shapes.min[i];
            largest[i] = source->options.shapes.max[i];
        }
    }
    files->smallest = smallest;
    files->largest = largest;
    return KILN_OK;
}

/* A name that is no input's would be a slip, which random values must not hide. */
static Status invent_missing(const Source *source, const char *list, BatchSource *files, Error *err)
{
    const int missing = source->model->graph->inputs.count - files->folders.count;
    if (!source->invents_missing || file_exists(list) || !*files->folders.items->name || !missing)
        return KILN_OK;
    if (files->left_out.count)
        return fail(err, KILN_BAD_USAGE, "%s is for no input of %s", files->left_out.items[0], source->model->path);
    report(&source->settings->reporter, KILN_LOG_INFO, "%d input(s) have no data, and get random values", missing);
    files->stand_ins = samples_invent(source->arena, source->model, source->options.shapes.opt).invented;
    return KILN_OK;
}

Status source_samples(Source *source, const char *path, Samples *samples, Error *err)
{
    const Shape *opt = source->options.shapes.opt;
    if (!path) {
        *samples = samples_invent(source->arena, source->model, opt);
        return KILN_OK;
    }
    TRY(samples_open(source->arena, source->model, path, &source->photo, source->has_open_shapes ? NULL : opt, samples,
                     err));
    TRY(bound_raw_files(source, &samples->files, err));
    TRY(invent_missing(source, path, &samples->files, err));
    announce_left_out(source, path, &samples->files);
    TRY(check_photos(source, &samples->files, err));
    TRY(samples_follow_state(source->arena, samples, &source->options, err));
    if (!source->has_open_shapes || source->options.warns_outside_range)
        return KILN_OK;
    Arena *scratch = arena_create(source->arena);
    Sample first;
    TRY(samples_read(scratch, samples, 0, &first, err));
    const Shape *shapes = sample_shapes(source->arena, samples, &first);
    source->options.shapes = (ShapeRange){shapes, shapes, shapes};
    source->has_open_shapes = false;
    arena_destroy(scratch);
    return KILN_OK;
}

void source_restore_kernels(const Source *source, Engine *engine)
{
    engine_import_cache(engine, source->kernels);
    selector_import_winners(engine_selector(engine), json_object_get(source->record, "tactics"));
}

Status refuse_placeholder_scales(const Source *source, Error *err)
{
    if (source->settings->allows_placeholder_scales || !has_placeholder_scales(source->model))
        return KILN_OK;
    if (source->record)
        return fail(err, KILN_BAD_MODEL,
                    "%s has placeholder scales from random inputs, so its results are wrong; build it again with "
                    "--data, or give --allow-placeholder-scales",
                    source->model->path);
    report(&source->settings->reporter, KILN_LOG_WARNING,
           "%s has placeholder scales from random inputs; quantize it again with --data", source->model->path);
    return KILN_OK;
}

Status source_engine(Arena *arena, const Source *source, Engine **engine, Error *err)
{
    TRY(engine_create(arena, source->model, &source->options, engine, err));
    const char *built_for = json_string_value(json_object_get(source->record, "target"));
    if (source->why_no_gpu && built_for && strcmp(built_for, "cpu") != 0)
        report(&source->settings->reporter, KILN_LOG_WARNING, "%s was built for %s, but runs on the CPU: %s",
               source->model->path, built_for, source->why_no_gpu);
    source_restore_kernels(source, *engine);
    if (!source->record)
        warn_of_slow_layers(arena, *engine);
    return engine_learn_range(*engine, err);
}

const char *announce_device(const Engine *engine)
{
    const char *description = engine_options(engine)->backend->describe(engine_device(engine));
    report(&engine_options(engine)->device.reporter, KILN_LOG_INFO, "Device: %s", description);
    return description;
}
