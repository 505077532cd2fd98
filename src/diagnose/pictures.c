#include "diagnose/pictures.h"

#include <math.h>
#include <string.h>

#include "base/statistics.h"

enum { MOST_SAMPLES = 4, MOST_INPUTS = 2, LONGEST_SIDE = 256, MOST_POINTS = 400 };

/* ---- Images ---- */

typedef struct Image {
    Shape shape; /* channels, rows and columns */
    Access access;
    int64_t block, width, cells; /* a cell of its picture is a square block of pixels */
} Image;

/* [N, C, H, W], [N, H, W, C] with few channels, or [N, H, W]. It is the first along N. */
static bool as_image(const Shape *shape, Image *image)
{
    enum { SMALLEST_SIDE = 8, FEW_CHANNELS = 4 };
    const int64_t *dims = shape->dims;
    if ((shape->rank != 3 && shape->rank != 4) || !shape_count(shape))
        return false;
    const bool is_last = shape->rank == 4 && dims[3] <= FEW_CHANNELS;
    image->shape = shape->rank == 3 ? SHAPE(1, dims[1], dims[2])
                   : is_last        ? SHAPE(dims[3], dims[1], dims[2])
                                    : SHAPE(dims[1], dims[2], dims[3]);
    image->access = is_last ? (Access){0, {1, dims[2] * dims[3], dims[3]}} : access_dense(&image->shape);
    const int64_t rows = image->shape.dims[1], columns = image->shape.dims[2];
    image->block = ceil_div(max_i64(rows, columns), LONGEST_SIDE);
    image->width = ceil_div(columns, image->block);
    image->cells = ceil_div(rows, image->block) * image->width;
    return min_i64(rows, columns) >= SMALLEST_SIDE && max_i64(rows, columns) <= 4 * min_i64(rows, columns);
}

static int64_t cell_of(const Image *image, int64_t element)
{
    const int64_t *dims = image->shape.dims;
    return element / dims[2] % dims[1] / image->block * image->width + element % dims[2] / image->block;
}

/* The values from `lowest` to `highest` become bytes, and what is not finite is brightest. */
static json_t *picture_of(Arena *arena, const Image *image, const double *values, int channels, double lowest,
                          double highest)
{
    Text pixels = text_create(arena);
    for (int64_t i = 0; i < image->cells * channels; i++) {
        const double share = highest > lowest ? (values[i] - lowest) / (highest - lowest) : 0;
        text_format(&pixels, "%02x", isfinite(values[i]) ? (unsigned)lrint(255 * fmin(1, share)) : 255);
    }
    return json_pack("{sI si so ss}", "width", (json_int_t)image->width, "channels", channels, "highest",
                     json_measure(highest), "pixels", pixels.chars);
}

/* An input as a person would see it, with the photos' arithmetic undone. */
static json_t *draw_input(Arena *arena, const Tensor *input, const Image *image, const PhotoOptions *photo)
{
    const int channels = (int)image->shape.dims[0];
    const int64_t plane = shape_span(&image->shape, 1, 3), count = image->cells * channels;
    double *means = NEW_ARRAY(arena, double, 2 * count), *counts = means + count;
    for (int64_t i = 0; i < shape_count(&image->shape); i++) {
        const int channel = (int)(i / plane);
        const int64_t at = cell_of(image, i) * channels + (photo->bgr ? channels - 1 - channel : channel);
        const double value = tensor_get(input, access_offset(&image->access, &image->shape, i));
        means[at] += dtype_is_float(input->type) ? value * photo->std[channel] + photo->mean[channel] : value;
        counts[at]++;
    }
    double lowest = INFINITY, highest = -INFINITY;
    for (int64_t at = 0; at < count; at++) {
        means[at] /= counts[at];
        if (isfinite(means[at])) {
            lowest = fmin(lowest, means[at]);
            highest = fmax(highest, means[at]);
        }
    }
    return picture_of(arena, image, means, channels, lowest, highest);
}

/* Each cell has the root mean square of its pixels, over the channels. A few outliers must not darken all the rest. */
static json_t *draw_magnitude(Arena *arena, const Tensor *tensor, const Tensor *less, const Image *image)
{
    double *sizes = NEW_ARRAY(arena, double, 2 * image->cells), *counts = sizes + image->cells;
    for (int64_t i = 0; i < shape_count(&image->shape); i++) {
        const int64_t at = access_offset(&image->access, &image->shape, i);
        sizes[cell_of(image, i)] += pow(tensor_get(tensor, at) - (less ? tensor_get(less, at) : 0), 2);
        counts[cell_of(image, i)]++;
    }
    double *sorted = NEW_ARRAY(arena, double, image->cells);
    for (int64_t cell = 0; cell < image->cells; cell++) {
        sizes[cell] = sqrt(sizes[cell] / counts[cell]);
        sorted[cell] = isfinite(sizes[cell]) ? sizes[cell] : 0;
    }
    sort_doubles(sorted, image->cells);
    const double usual_top = sorted[(image->cells - 1) * 995 / 1000];
    return picture_of(arena, image, sizes, 1, 0, usual_top > 0 ? usual_top : sorted[image->cells - 1]);
}

/* ---- Other outputs ---- */

static int64_t place_of_largest(const Tensor *tensor)
{
    int64_t largest = 0;
    for (int64_t i = 1; i < shape_count(&tensor->shape); i++)
        if (tensor_get(tensor, i) > tensor_get(tensor, largest))
            largest = i;
    return largest;
}

/* Pairs of the reference's element and the result's: of each stretch, the one with the most error. */
static json_t *pair_elements(const Tensor *own, const Tensor *exact)
{
    const int64_t count = shape_count(&exact->shape), step = ceil_div(count, MOST_POINTS);
    json_t *points = json_array();
    for (int64_t first = 0; first < count; first += step) {
        int64_t worst = first;
        double most = -1;
        for (int64_t i = first; i < min_i64(first + step, count); i++) {
            const double wanted = tensor_get(exact, i), error = fabs(tensor_get(own, i) - wanted);
            if (error > most && isfinite(wanted)) {
                worst = i;
                most = error;
            }
        }
        json_array_append_new(
            points, json_pack("[oo]", json_measure(tensor_get(exact, worst)), json_measure(tensor_get(own, worst))));
    }
    return points;
}

static void draw_output(Arena *arena, const Tensor *own, const Tensor *exact, const json_t *measured, json_t *picture)
{
    const char *kind = json_string_value(json_object_get(measured, "kind"));
    const bool has_scores = kind && !strcmp(kind, "scores"), is_embedding = kind && !strcmp(kind, "embedding");
    const Shape *shape = &exact->shape;
    Image image;
    if (as_image(shape, &image) && (shape->rank == 4 || (!has_scores && !is_embedding))) {
        json_object_set_new(picture, "maps",
                            json_pack("{so so}", "reference", draw_magnitude(arena, exact, NULL, &image), "error",
                                      draw_magnitude(arena, own, exact, &image)));
        return;
    }
    json_object_set_new(picture, "points", pair_elements(own, exact));
    json_object_set_new(picture, "elements", json_integer(shape_count(shape)));
    if (has_scores && shape->rank && shape_count(shape) == shape->dims[shape->rank - 1])
        json_object_set_new(picture, "top_classes",
                            json_pack("[II]", (json_int_t)place_of_largest(exact), (json_int_t)place_of_largest(own)));
}

/* ---- Which samples ---- */

typedef struct Finding {
    json_t *output, *sample; /* of the check */
    int batch;
    int64_t row; /* -1 for the whole batch */
    double nrmse;
} Finding;

typedef VEC(Finding) Findings;

static Findings list_findings(Arena *arena, const json_t *check)
{
    Findings findings = {0};
    const json_t *outputs = json_object_get(check, "outputs");
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        json_t *output = json_array_get(outputs, i), *replayed = json_object_get(output, "replayed");
        const json_t *samples = json_object_get(replayed ? replayed : output, "worst_samples");
        for (size_t j = 0; j < json_array_size(samples); j++) {
            json_t *sample = json_array_get(samples, j);
            const json_t *row = json_object_get(sample, "row"), *nrmse = json_object_get(sample, "nrmse");
            PUSH(arena, findings,
                 (Finding){output, sample, (int)json_integer_value(json_object_get(sample, "batch")),
                           row ? json_integer_value(row) : -1,
                           json_is_number(nrmse) ? json_number_value(nrmse) : INFINITY});
        }
    }
    return findings;
}

/* The worst that is left; null if there is none. Other outputs' findings for the same sample go with it. */
static const Finding *take_worst(const Findings *findings)
{
    Finding *worst = NULL;
    for (Finding *each = findings->items; each < findings->items + findings->count; each++)
        if (each->nrmse > (worst ? worst->nrmse : 0))
            worst = each;
    if (!worst)
        return NULL;
    for (Finding *each = findings->items; each < findings->items + findings->count; each++)
        if (each->batch == worst->batch && each->row == worst->row)
            each->nrmse = 0;
    return worst;
}

static Tensor row_of(const Tensor *whole, int64_t row)
{
    Tensor part = *whole;
    if (row < 0 || !part.shape.rank || row >= part.shape.dims[0])
        return part;
    part.shape.dims[0] = 1;
    part.data = (char *)part.data + row * tensor_bytes(&part);
    return part;
}

static json_t *draw_inputs(Arena *arena, const Sitting *sitting, const Sample *sample, int64_t row)
{
    const Values *ports = &sitting->samples->model->graph->inputs;
    json_t *pictures = json_owned(arena, json_array());
    for (int i = 0; i < ports->count; i++) {
        const Tensor input = row_of(&sample->inputs[i], row);
        Image image;
        if (!as_image(&input.shape, &image) || json_array_size(pictures) == MOST_INPUTS)
            continue;
        if (image.shape.dims[0] != 1 && image.shape.dims[0] != 3)
            continue;
        json_t *picture = draw_input(arena, &input, &image, sitting->photo);
        json_object_set_new(picture, "name", json_name(ports->items[i]->name));
        json_array_append_new(pictures, picture);
    }
    return pictures;
}

/* `runners` are the lowered model's and the reference's, or null. */
static Status draw_sample(Arena *arena, const Sitting *sitting, const Runner *runners, const Finding *finding,
                          json_t *picture, Error *err)
{
    Samples files = *sitting->samples;
    files.selected.count = 0; /* a finding has its place in the files, and not in the held-out share */
    Sample sample;
    TRY(samples_read(arena, &files, finding->batch, &sample, err));
    const char *name = json_string_value(json_object_get(finding->output, "name"));
    json_object_set(picture, "output", json_object_get(finding->output, "name"));
    json_object_set(picture, "inputs", draw_inputs(arena, sitting, &sample, finding->row));
    /* What follows a choice may come in another order, so its elements do not pair up. */
    if (!runners || !name || json_object_get(finding->output, "replayed"))
        return KILN_OK;
    NamedTensors got = {0}, wanted = {0};
    TRY(runner_run(arena, &runners[0], &sample, &got, err));
    TRY(runner_run(arena, &runners[1], &sample, &wanted, err));
    const Tensor *own = named_tensor_find(&got, name), *exact = named_tensor_find(&wanted, name);
    if (!own || !exact || !shape_equal(&own->shape, &exact->shape) || !shape_count(&own->shape))
        return KILN_OK;
    const Tensor own_row = row_of(own, finding->row), exact_row = row_of(exact, finding->row);
    draw_output(arena, &own_row, &exact_row, finding->output, picture);
    return KILN_OK;
}

static Status start_runner(Arena *arena, const Version *version, const Samples *samples, Runner *runner, Error *err)
{
    Engine *engine;
    TRY(engine_create(arena, version->model, &version->options, &engine, err));
    return runner_create(arena, engine, samples, runner, err);
}

Status picture_worst_samples(Arena *arena, const Sitting *sitting, const json_t *check, json_t **pictures, Error *err)
{
    *pictures = json_owned(arena, json_array());
    Arena *scratch = arena_create(arena);
    const Findings findings = list_findings(scratch, check);
    Runner *runners = NULL;
    if (sitting->reference && findings.count) {
        runners = NEW_ARRAY(scratch, Runner, 2);
        TRY(start_runner(scratch, sitting->lowered, sitting->samples, &runners[0], err));
        TRY(start_runner(scratch, sitting->reference, sitting->samples, &runners[1], err));
    }
    for (int i = 0; i < MOST_SAMPLES; i++) {
        const Finding *finding = take_worst(&findings);
        if (!finding)
            break;
        Arena *own = arena_create(scratch);
        json_t *picture = json_owned(own, json_copy(finding->sample));
        TRY(draw_sample(own, sitting, runners, finding, picture, err));
        json_array_append(*pictures, picture);
        arena_destroy(own);
    }
    arena_destroy(scratch);
    return KILN_OK;
}
