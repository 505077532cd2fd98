#include "precision/quantize/weights.h"

#include <math.h>

#include "ops/op.h"

Tensor largest_weights(Arena *arena, const Site *site, const Tensor *weight)
{
    enum { BLOCK = 4096 };
    const Shape *shape = &weight->shape;
    const int64_t count = shape_count(shape), channels = site->has_axis ? shape->dims[site->axis] : 1;
    const int64_t run = site->has_axis ? shape_span(shape, site->axis + 1, shape->rank) : count;
    const Tensor result = tensor_create(arena, KILN_F32, &SHAPE(channels));
    float *largest = result.data, values[BLOCK];
    for (int64_t first = 0, channel = 0, in_run = 0; first < count; first += BLOCK) {
        const int64_t size = min_i64(BLOCK, count - first);
        dtype_convert(values, KILN_F32, (const char *)weight->data + first * dtype_size(weight->type), weight->type,
                      size, false);
        for (int64_t at = 0, length; at < size; at += length) {
            length = min_i64(size - at, run - in_run);
            float most = largest[channel];
            for (int64_t i = at; i < at + length; i++)
                most = fabsf(values[i]) > most ? fabsf(values[i]) : most;
            largest[channel] = most;
            in_run += length;
            if (in_run == run) {
                in_run = 0;
                channel = channel + 1 < channels ? channel + 1 : 0;
            }
        }
    }
    tensor_drop_pages(weight);
    return result;
}

double largest_finite(const Tensor *tensor)
{
    enum { BLOCK = 4096 };
    float values[BLOCK], largest = 0;
    for (int64_t first = 0, count = shape_count(&tensor->shape); first < count; first += BLOCK) {
        const int64_t size = min_i64(BLOCK, count - first);
        dtype_convert(values, KILN_F32, (const char *)tensor->data + first * dtype_size(tensor->type), tensor->type,
                      size, false);
        for (int64_t i = 0; i < size; i++)
            largest = fabsf(values[i]) > largest && isfinite(values[i]) ? fabsf(values[i]) : largest;
    }
    tensor_drop_pages(tensor);
    return largest;
}

Tensor weight_codes(Arena *arena, const Site *site, const Tensor *weight, const Tensor *scales, DType type)
{
    Arena *scratch = arena_create(arena);
    Program *p = program_create(scratch);
    Prim *divisor =
        along_axis(p, widen(p, prim_constant(p, scales)), site->has_axis ? site->axis : 0, weight->shape.rank);
    Prim *scaled = prim_binary(p, SCALAR_DIV, widen(p, prim_weight(p, weight, 0)), divisor);
    scaled = dtype_is_float(type) ? scaled : prim_unary(p, SCALAR_ROUND, scaled);
    const Tensor codes =
        tensor_convert(arena, prim_value(p, prim_cast_by(p, SCALAR_CAST_SATURATE, scaled, type)), type);
    arena_destroy(scratch);
    return codes;
}

/* ---- By input and output channel ---- */

/* Walks the weights in the order of memory. */
typedef struct WeightWalk {
    int64_t at, count, filter, channel;
    int64_t filters, group_filters, group_channels, taps, row, column, tap;
    bool filters_are_rows;
} WeightWalk;

static WeightWalk start_walk(const Site *site)
{
    const Shape *shape = &site_value(site, site->node)->constant->shape;
    const int64_t filters = shape->dims[site->channel_axis];
    const int64_t groups =
        site->channel_axis ? 1 : node_int(site->node, "group", 1); /* transposed, it has all channels */
    return (WeightWalk){.count = shape_count(shape),
                        .filters = filters,
                        .group_filters = max_i64(1, filters / max_i64(1, groups)),
                        .group_channels = shape->dims[1 - site->channel_axis],
                        .taps = shape_span(shape, 2, shape->rank),
                        .filters_are_rows = site->channel_axis == 0};
}

static inline void step(WeightWalk *walk)
{
    walk->at++;
    if (++walk->tap < walk->taps)
        return;
    walk->tap = 0;
    if (++walk->column < (walk->filters_are_rows ? walk->group_channels : walk->filters)) {
        ++*(walk->filters_are_rows ? &walk->channel : &walk->filter);
        return;
    }
    walk->column = 0;
    walk->row++;
    walk->filter = walk->filters_are_rows ? walk->row : 0;
    walk->channel = walk->filters_are_rows ? walk->row / walk->group_filters * walk->group_channels : walk->row;
}

#define EACH_WEIGHT(walk, site) for (WeightWalk walk = start_walk(site); (walk).at < (walk).count; step(&(walk)))

int64_t input_channels(const Site *site)
{
    const WeightWalk walk = start_walk(site);
    return node_int(site->node, "transA", 0) ? 0 : walk.group_channels * ceil_div(walk.filters, walk.group_filters);
}

void note_channel_weights(Arena *arena, const Site *site, float *largest)
{
    Arena *scratch = arena_create(arena);
    const float *weights = tensor_convert(scratch, site_value(site, site->node)->constant, KILN_F32).data;
    float *by_filter = NEW_ARRAY(scratch, float, start_walk(site).filters);
    EACH_WEIGHT(walk, site)
        if (fabsf(weights[walk.at]) > by_filter[walk.filter])
            by_filter[walk.filter] = fabsf(weights[walk.at]);
    EACH_WEIGHT(walk, site)
        if (fabsf(weights[walk.at]) > largest[walk.channel] * by_filter[walk.filter])
            largest[walk.channel] = fabsf(weights[walk.at]) / by_filter[walk.filter];
    arena_destroy(scratch);
}

Tensor divided_weights(Arena *arena, const Site *site, const Tensor *weight, const float *factors)
{
    Arena *scratch = arena_create(arena);
    const Tensor wide = tensor_convert(scratch, weight, KILN_F32);
    EACH_WEIGHT(walk, site)
        ((float *)wide.data)[walk.at] /= factors[walk.channel];
    const Tensor result = tensor_convert(arena, &wide, weight->type);
    arena_destroy(scratch);
    return result;
}

Tensor rounding_shift(Arena *arena, const Site *site, const Tensor *weight, const Tensor *scales)
{
    const Tensor shift = tensor_create(arena, KILN_F32, &SHAPE(start_walk(site).filters));
    Arena *scratch = arena_create(arena);
    const int8_t *codes = weight_codes(scratch, site, weight, scales, KILN_I8).data;
    const float *exact = tensor_convert(scratch, weight, KILN_F32).data,
                *steps = tensor_convert(scratch, scales, KILN_F32).data;
    const float *means = site->range->means, *drifts = site->range->drifts;
    EACH_WEIGHT(walk, site) {
        const float rounded = (float)codes[walk.at] * steps[site->has_axis ? walk.filter : 0];
        ((float *)shift.data)[walk.filter] +=
            (rounded - exact[walk.at]) * means[walk.channel] + rounded * drifts[walk.channel];
    }
    arena_destroy(scratch);
    return shift;
}
