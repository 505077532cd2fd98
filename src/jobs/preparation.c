#include "jobs/preparation.h"

#include <math.h>

#include "base/read_files.h"
#include "data/preparation.h"

/* ---- Photos ---- */

static bool states_scaling(const Settings *settings)
{
    return was_given(settings, "scale") || was_given(settings, "mean") || was_given(settings, "std");
}

static void apply_options(const Settings *settings, PhotoOptions *photo)
{
    const PhotoOptions *given = &settings->photo;
    for (int i = 0; i < 3; i++) {
        photo->mean[i] = was_given(settings, "mean") ? given->mean[i] : photo->mean[i];
        photo->std[i] = was_given(settings, "std") ? given->std[i] : photo->std[i];
    }
    if (was_given(settings, "scale")) {
        photo->scale = given->scale;
        photo->scaling = SCALING_OF_STORED;
    } else if (states_scaling(settings) && !photo->scaling) {
        photo->scaling = SCALING_OF_BYTES;
    }
    if (was_given(settings, "size") || settings->shapes.count || settings->opt_shapes.count ||
        settings->max_shapes.count) {
        photo->height = given->height;
        photo->width = given->width;
    }
    if (was_given(settings, "fit")) {
        photo->fit = given->fit;
        photo->crop_share = 0;
    }
    if (was_given(settings, "bgr"))
        photo->bgr = given->bgr;
}

/* A mean of 127.5 is meant for pixels of 0 to 255, and the usual scale would ruin it. */
static bool is_in_pixel_units(const PhotoOptions *photo)
{
    for (int i = 0; i < 3; i++)
        if (fabsf(photo->mean[i]) > 1 || photo->std[i] > 2)
            return true;
    return false;
}

/* A config is one whole recipe, so a user who scales in another way gets none of it. */
static Status read_defaults(Source *source, const ModelFile *file, Error *err)
{
    const json_t *remembered = json_object_get(source->record, "photos");
    const char *config = file->is_on_disk ? preprocessor_config_of(source->arena, file->name) : NULL;
    read_files_add(config);
    if (remembered)
        TRY(add_context(err, preparation_from_json(remembered, &source->photo, err), "%s", file->name));
    if (source->photo.scaling || !config || states_scaling(source->settings))
        return KILN_OK;
    source->photo_config = config;
    return preprocessor_config_read(source->arena, config, &source->photo, err);
}

/* What is wrong waits for require_scaling, since most jobs read no photo. */
void choose_preparation(Source *source, const ModelFile *file)
{
    Error fault;
    source->photo = photo_default_options();
    if (read_defaults(source, file, &fault) != KILN_OK) {
        source->photo = photo_default_options();
        source->photo_config = NULL;
        source->photo_fault = arena_string(source->arena, fault.message);
    }
    const bool knows_scale = source->photo.scaling || was_given(source->settings, "scale");
    apply_options(source->settings, &source->photo);
    if (!knows_scale && is_in_pixel_units(&source->photo)) {
        source->photo.scaling = SCALING_UNKNOWN;
        source->photo_fault = "--mean or --std is too large for pixels of 0 to 1, so --scale is needed too";
    }
}

Status require_scaling(const Source *source, Error *err)
{
    if (source->photo.scaling)
        return KILN_OK;
    const char *unknown =
        source->record ? "the engine does not remember it" : "no preprocessor_config.json lies beside the model";
    return fail(
        err, KILN_BAD_USAGE,
        "kiln does not guess how photos are scaled for %s, and %s. Say it as in training: --scale 1 for pixels of "
        "0 to 255, --scale 1/255 for 0 to 1, or such as --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225",
        source->model->path, source->photo_fault ? source->photo_fault : unknown);
}

/* ---- The range of the inputs ---- */

typedef struct Span {
    double lowest, highest; /* the wrong way round if there is no value */
} Span;

/* Of finite floats. Integers are mostly indices, whose size means nothing. */
static Span widened(Arena *arena, Span span, const Tensor *tensor)
{
    if (!dtype_is_float(tensor->type))
        return span;
    const float *values = tensor->type == KILN_F32 ? tensor->data : tensor_convert(arena, tensor, KILN_F32).data;
    for (int64_t i = 0, count = shape_count(&tensor->shape); i < count; i++) {
        if (!isfinite(values[i]))
            continue;
        span.lowest = values[i] < span.lowest ? values[i] : span.lowest;
        span.highest = values[i] > span.highest ? values[i] : span.highest;
    }
    return span;
}

typedef struct Survey {
    int input_count;
    Span *spans;
} Survey;

static Status survey_sample(void *state, Arena *arena, const Sample *sample, Error *err)
{
    (void)err;
    const Survey *survey = state;
    for (int i = 0; i < survey->input_count; i++)
        survey->spans[i] = widened(arena, survey->spans[i], &sample->inputs[i]);
    return KILN_OK;
}

static Status remember_ranges(Arena *arena, const Source *source, const Samples *samples, json_t *record, Error *err)
{
    const Values *inputs = &samples->model->graph->inputs;
    Survey survey = {inputs->count, NEW_ARRAY(arena, Span, inputs->count)};
    for (int i = 0; i < inputs->count; i++)
        survey.spans[i] = (Span){INFINITY, -INFINITY};
    TRY(samples_visit(arena, samples, &source->settings->reporter, "Noting the inputs", survey_sample, &survey, err));
    json_t *ranges = json_object();
    for (int i = 0; i < inputs->count; i++)
        if (survey.spans[i].lowest <= survey.spans[i].highest)
            json_object_set_new(ranges, inputs->items[i]->name,
                                json_pack("[ff]", survey.spans[i].lowest, survey.spans[i].highest));
    json_object_set_new(record, "input_ranges", ranges);
    return KILN_OK;
}

Status remember_inputs(Arena *arena, const Source *source, const Samples *calibration, json_t *record, Error *err)
{
    if (source->photo.scaling || given_in_group(source->settings, "Photos"))
        json_object_set_new(record, "photos", preparation_to_json(&source->photo));
    else
        json_object_set(record, "photos", json_object_get(source->record, "photos"));
    if (calibration && !calibration->invented)
        return remember_ranges(arena, source, calibration, record, err);
    json_object_set(record, "input_ranges", json_object_get(source->record, "input_ranges"));
    return KILN_OK;
}

static double magnitude(Span span)
{
    return fmax(fabs(span.lowest), fabs(span.highest));
}

/* Pixels of 0 to 1 lie inside a range of 0 to 255, and are no nearer to it for that. */
static bool is_far_from(Span known, Span span)
{
    const double margin = fmax(known.highest - known.lowest, magnitude(known)) / 2;
    const bool is_faint = span.lowest < span.highest && magnitude(span) < magnitude(known) / 100;
    return span.lowest < known.lowest - margin || span.highest > known.highest + margin || is_faint;
}

bool warn_of_strange_input(Arena *arena, const Source *source, const Sample *sample)
{
    const Values *inputs = &source->model->graph->inputs;
    for (int i = 0; i < inputs->count; i++) {
        Span known;
        json_t *range = json_object_get(json_object_get(source->record, "input_ranges"), inputs->items[i]->name);
        if (!range || json_unpack(range, "[FF]", &known.lowest, &known.highest))
            continue;
        const Span span = widened(arena, (Span){INFINITY, -INFINITY}, &sample->inputs[i]);
        if (!is_far_from(known, span))
            continue;
        report(&source->settings->reporter, KILN_LOG_WARNING,
               "%s: input \"%s\" goes from %.4g to %.4g, far outside the range that the engine was calibrated on, %.4g "
               "to %.4g; the outputs may be wrong. Prepare it as that data was, or build on data like it",
               sample->path, inputs->items[i]->name, span.lowest, span.highest, known.lowest, known.highest);
        return true;
    }
    return false;
}
