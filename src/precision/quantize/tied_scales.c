#include "precision/quantize/tied_scales.h"

#include <math.h>
#include <stdlib.h>

#include "ops/op.h"
#include "passes/merge_branches.h"
#include "precision/quantize/scaling.h"
#include "precision/quantize/smoothing.h"
#include "precision/quantize/weights.h"

typedef struct Layer {
    const Node *node;
    const Tensor *filters;
    Site *input, *weight, *output; /* the last may be null */
    const Node *sum;               /* the Add that alone reads its result */
} Layer;

/* ---- Finding pairs ---- */

static bool has_any_above(const Node *node, const char *name, int64_t most)
{
    const Attribute *list = node_attribute(node, name, ATTRIBUTE_INTS);
    for (int i = 0; list && i < list->count; i++)
        if (list->ints[i] > most)
            return true;
    return false;
}

/* A convolution of one tap, from the site of its input on. */
static bool read_layer(const Table *nodes, const UseIndex *uses, const Sites *sites, int at, Layer *layer)
{
    Site *input = &sites->items[at], *weight = input + 1;
    if (at + 1 == sites->count || !input->range || weight->node != input->node || weight->range != input->range ||
        !weight->has_axis || weight->axis != weight->channel_axis || range_top(input->range) == 0)
        return false;
    const Node *node = table_get_name(nodes, input->node->name);
    if (!node_is(node, "Conv") || node_int(node, "group", 1) != 1 || has_any_above(node, "pads", 0))
        return false;
    const Tensor *filters = node_constant(node, 1);
    const Uses readers = value_uses(uses, node_output(node, 0));
    if (shape_span(&filters->shape, 2, filters->shape.rank) != 1 || readers.count != 1 ||
        !node_is(readers.items[0].node, "Add"))
        return false;
    Site *output = at + 2 < sites->count && weight[1].node == input->node ? weight + 1 : NULL;
    *layer = (Layer){node, filters, input, weight, output, readers.items[0].node};
    return true;
}

static bool would_be_joined(const Layer *a, const Layer *b)
{
    const int64_t *first = a->filters->shape.dims, *second = b->filters->shape.dims;
    const bool skips_pixels = has_any_above(a->node, "strides", 1) || has_any_above(b->node, "strides", 1);
    return a->sum == b->sum && a->filters->type == b->filters->type && first[0] == second[0] &&
           pays_to_join_inputs(first[1], second[1], first[0], skips_pixels);
}

/* ---- Tying their scales ---- */

/* `own` with larger factors, so that it fills a range that is `other`'s times 2 to the power of `shift`. It keeps all
 * its levels, and a power of two is exact in every type of scale. */
static Range *stretched(Arena *arena, const Range *own, const Range *other, int *shift)
{
    /* Factors of exactly 1 would drop out of the kernel, and a refit could then need another kernel. */
    const float least_stretch = 1.01F;
    *shift = (int)ceil(log2(least_stretch * (double)range_top(own) / range_top(other)));
    Range *range = arena_copy(arena, own, sizeof *own);
    range->highest = ldexpf(range_top(other), *shift);
    range->lowest = -range->highest;
    range->factors = NEW_ARRAY(arena, float, own->channels);
    range->means = NEW_ARRAY(arena, float, own->channels);
    range->drifts = NEW_ARRAY(arena, float, own->channels);
    for (int64_t i = 0; i < own->channels; i++) {
        const float before = own->factors ? own->factors[i] : 1;
        range->factors[i] = with_eight_bits(before * range->highest / range_top(own));
        range->means[i] = own->means[i] * range->factors[i] / before;
        range->drifts[i] = own->drifts[i] * range->factors[i] / before;
    }
    return range;
}

static const float *largest_by_filter(Arena *arena, const Layer *layer, const Range *range)
{
    const Tensor smoothed =
        range->factors ? divided_weights(arena, layer->weight, layer->filters, range->factors) : *layer->filters;
    return largest_weights(arena, layer->weight, &smoothed).data;
}

/* Only `own`'s input is changed, so `other`'s may have more readers. Each pair of filters gets the coarser of their two
 * steps, whose rounding would have been most of the sum's error anyway. */
static void tie(Arena *arena, const Layer *own, const Layer *other)
{
    int shift;
    Range *range = stretched(arena, own->input->range, other->input->range, &shift);
    const float *mine = largest_by_filter(arena, own, range),
                *theirs = largest_by_filter(arena, other, other->input->range);
    const Shape shape = SHAPE(own->filters->shape.dims[0]);
    Tensor smaller = tensor_create(arena, own->filters->type, &shape),
           larger = tensor_create(arena, own->filters->type, &shape);
    /* The input with the larger scale has the smaller ones for its filters. Those round, and the others are exact. */
    const float *of_smaller = shift > 0 ? mine : theirs, *of_larger = shift > 0 ? theirs : mine;
    for (int64_t i = 0; i < shape.dims[0]; i++) {
        fit_scale(&smaller, i, fmaxf(of_smaller[i], ldexpf(of_larger[i], -abs(shift))), INT8_MAX);
        tensor_set(&larger, i, ldexp(tensor_get(&smaller, i), abs(shift)));
        if (!isfinite(tensor_get(&larger, i)))
            return;
    }
    own->input->range = own->weight->range = range;
    own->weight->scales = shift > 0 ? smaller : larger;
    other->weight->scales = shift > 0 ? larger : smaller;
    for (int i = 0; i < 2; i++) {
        Site *output = (i ? other : own)->output;
        if (output)
            output->is_enabled = false;
    }
}

void tie_shortcuts(Arena *arena, const Table *nodes, const UseIndex *uses, Sites *sites)
{
    VEC(Layer) layers = {0};
    Layer layer;
    for (int at = 0; at < sites->count; at++)
        if (read_layer(nodes, uses, sites, at, &layer))
            PUSH(arena, layers, layer);
    for (const Layer *a = layers.items; a < layers.items + layers.count; a++) {
        if (value_uses(uses, node_input(a->node, 0)).count > 1)
            continue;
        for (const Layer *b = layers.items; b < layers.items + layers.count; b++)
            if (b != a && !b->weight->scales.data && would_be_joined(a, b))
                tie(arena, a, b);
    }
}
