#include "diagnose/page.h"

#include <math.h>
#include <string.h>

__asm__(".pushsection .rodata\nreport_template: .incbin \"" REPORT_TEMPLATE "\"\n.byte 0\n.popsection");
extern const char report_template[] __attribute__((visibility("hidden")));

/* ---- Error maps ---- */

/* [N, C, H, W], [N, H, W, C] with few channels, or [N, H, W]. As channels, rows and columns of the first image. */
static bool as_image(const Shape *shape, Shape *image, Access *access)
{
    enum { SMALLEST_SIDE = 8, FEW_CHANNELS = 4 };
    const int64_t *dims = shape->dims;
    const bool is_last = shape->rank == 4 && dims[3] <= FEW_CHANNELS;
    *image = shape->rank == 3 ? SHAPE(1, dims[1], dims[2])
             : is_last        ? SHAPE(dims[3], dims[1], dims[2])
                              : SHAPE(dims[1], dims[2], dims[3]);
    *access = is_last ? (Access){0, {1, dims[2] * dims[3], dims[3]}} : access_dense(image);
    const int64_t shorter = min_i64(image->dims[1], image->dims[2]), longer = max_i64(image->dims[1], image->dims[2]);
    return (shape->rank == 3 || shape->rank == 4) && shape_count(shape) && shorter >= SMALLEST_SIDE &&
           longer <= 4 * shorter;
}

/* Each cell has the root mean square of its block of pixels, over the channels. */
static json_t *coarse_map(Arena *arena, const Tensor *tensor, const Tensor *less, const Shape *image,
                          const Access *access, int64_t block)
{
    const int64_t width = ceil_div(image->dims[2], block), cells = ceil_div(image->dims[1], block) * width;
    double *sums = NEW_ARRAY(arena, double, 2 * cells), *counts = sums + cells;
    for (int64_t i = 0; i < shape_count(image); i++) {
        const int64_t at = access_offset(access, image, i);
        const int64_t cell = i / image->dims[2] % image->dims[1] / block * width + i % image->dims[2] / block;
        sums[cell] += pow(tensor_get(tensor, at) - (less ? tensor_get(less, at) : 0), 2);
        counts[cell]++;
    }
    json_t *values = json_array();
    for (int64_t cell = 0; cell < cells; cell++)
        json_array_append_new(values, json_measure(sqrt(sums[cell] / counts[cell])));
    return values;
}

static Status run_first(Arena *arena, const Version *version, const Samples *samples, NamedTensors *outputs, Error *err)
{
    Engine *engine;
    Runner runner;
    Sample sample;
    TRY(engine_create(arena, version->model, &version->options, &engine, err));
    TRY(runner_create(arena, engine, samples, &runner, err));
    TRY(samples_read(arena, samples, 0, &sample, err));
    return runner_run(arena, &runner, &sample, outputs, err);
}

Status map_errors(Arena *arena, const Version *lowered, const Version *reference, const Samples *samples, json_t **maps,
                  Error *err)
{
    enum { LONGEST_SIDE = 160, MOST_MAPS = 8 };
    Arena *scratch = arena_create(arena);
    NamedTensors got = {0}, wanted = {0};
    *maps = json_owned(arena, json_array());
    TRY(run_first(scratch, lowered, samples, &got, err));
    TRY(run_first(scratch, reference, samples, &wanted, err));
    for (int i = 0; i < wanted.count; i++) {
        if (json_array_size(*maps) == MOST_MAPS)
            break;
        const Tensor *exact = &wanted.items[i].tensor, *own = named_tensor_find(&got, wanted.items[i].name);
        Shape image;
        Access access;
        if (!own || !shape_equal(&own->shape, &exact->shape) || !as_image(&exact->shape, &image, &access))
            continue;
        const int64_t block = ceil_div(max_i64(image.dims[1], image.dims[2]), LONGEST_SIDE);
        json_array_append_new(*maps, json_pack("{so sI so so}", "output", json_name(wanted.items[i].name), "width",
                                               (json_int_t)ceil_div(image.dims[2], block), "reference",
                                               coarse_map(scratch, exact, NULL, &image, &access, block), "error",
                                               coarse_map(scratch, own, exact, &image, &access, block)));
    }
    arena_destroy(scratch);
    return KILN_OK;
}

/* ---- The page ---- */

/* With no "<" in the data, no name can end the element that holds it. The page's script writes names only as text. */
const char *report_page(Arena *arena, const json_t *report)
{
    static const char gap[] = "@REPORT@";
    const char *middle = strstr(report_template, gap);
    Text page = text_create(arena);
    text_append(&page, report_template, middle - report_template);
    for (const char *at = json_text(arena, report, JSON_COMPACT | JSON_REAL_PRECISION(4)); *at; at++)
        text_append(&page, *at == '<' ? "\\u003c" : at, *at == '<' ? 6 : 1);
    text_format(&page, "%s", middle + strlen(gap));
    return page.chars;
}
