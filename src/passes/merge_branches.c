/* Makes one layer of two whose results are added, so that the first is neither stored nor read. Two filters of one
 * image become their sum, as in RepVGG. A residual block's last layer and its shortcut read their inputs side by side.
 */
#include "passes/merge_branches.h"

#include "ops/compose.h"
#include "passes/fold_affine.h"
#include "passes/passes.h"

typedef struct Branch {
    Affine affine;
    const Prim *layer;
    Prim *input;
    Prim *weights; /* [filters, taps..., channels], where a matrix has taps of 1 */
    Convolution conv;
} Branch;

/* Weights that are dequantized have better ways to be multiplied. */
static bool are_stored_floats(const Prim *weights)
{
    while (weights->kind == PRIM_VIEW || is_loose_cast(weights))
        weights = weights->in[0];
    return weights->kind == PRIM_CONSTANT && dtype_is_float(weights->type) && dtype_size(weights->type) > 1;
}

static bool multiplies_codes(const Prim *layer)
{
    return layer->in[0]->type == KILN_I8 && layer->in[1]->type == KILN_I8 && layer->in[1]->is_constant;
}

static bool read_branch(Rewriter *r, Prim *x, Branch *branch)
{
    if (!read_affine(r, x, false, &branch->affine))
        return false;
    const Prim *sums = branch->affine.sums, *layer = branch->layer = is_map(sums, SCALAR_CAST) ? sums->in[0] : sums;
    const bool is_matrix = layer->kind == PRIM_MATMUL && layer->in[1]->shape.rank == 2;
    if ((!is_matrix && layer->kind != PRIM_CONV) || layer->shape.rank > MAX_IMAGE_RANK ||
        !(are_stored_floats(layer->in[1]) || multiplies_codes(layer)))
        return false;
    if (!is_matrix && layer->attr.conv.phases[0])
        return false;
    branch->input = layer->in[0];
    branch->weights = layer->in[1];
    branch->conv = layer->attr.conv;
    if (!is_matrix)
        return true;
    branch->weights = prim_move_axis(r->p, branch->weights, 1, 0);
    branch->conv = (Convolution){.groups = 1};
    for (int axis = 0; axis < layer->shape.rank - 2; axis++) {
        branch->weights = unsqueeze(r->p, branch->weights, 1);
        branch->conv.strides[axis] = branch->conv.dilations[axis] = 1;
    }
    return true;
}

static int64_t count_taps(const Branch *branch)
{
    return shape_span(&branch->weights->shape, 1, branch->weights->shape.rank - 1);
}

/* Whether each tap of `inner` is one of `outer`'s. If so, says which is its first along each axis. */
static bool find_taps(const Branch *outer, const Branch *inner, int64_t *firsts)
{
    const Convolution *a = &outer->conv, *b = &inner->conv;
    if (outer->input != inner->input || a->groups != b->groups)
        return false;
    for (int axis = 0; axis < outer->weights->shape.rank - 2; axis++) {
        const int64_t taps = inner->weights->shape.dims[axis + 1], shift = a->pads_before[axis] - b->pads_before[axis];
        const int64_t dilation = max_i64(a->dilations[axis], 1);
        firsts[axis] = shift / dilation;
        if (a->strides[axis] != b->strides[axis] || (taps > 1 && a->dilations[axis] != b->dilations[axis]) ||
            shift < 0 || shift % dilation || firsts[axis] + taps > outer->weights->shape.dims[axis + 1])
            return false;
    }
    return true;
}

/* Joining the inputs may copy both, which must cost less than the result that it saves. */
bool pays_to_join_inputs(int64_t first_channels, int64_t second_channels, int64_t filters, bool skips_pixels)
{
    enum { ALIGNMENT = 16, DEEPEST_BOUND_BY_MEMORY = 512 };
    const int64_t depth = first_channels + second_channels;
    /* Strided pixels are always copied, and a deep product would have hidden the traffic that this saves. */
    if (skips_pixels && depth > DEEPEST_BOUND_BY_MEMORY)
        return false;
    return first_channels % ALIGNMENT == 0 && second_channels % ALIGNMENT == 0 && depth <= filters;
}

/* Types that are wider than 16 bits are bound by their arithmetic instead. */
static bool is_worth_joining(const Branch *a, const Branch *b)
{
    bool skips_pixels = false;
    for (int i = 0; i < 2; i++) {
        const Branch *branch = i ? b : a;
        const int64_t last = branch->input->shape.rank - 1;
        if (count_taps(branch) > 1 || branch->conv.groups > 1)
            return false;
        for (int axis = 0; axis < last - 1; axis++)
            if (branch->conv.pads_before[axis] || branch->conv.pads_after[axis])
                return false;
        skips_pixels |= shape_span(&branch->input->shape, 0, last) > shape_span(&branch->layer->shape, 0, last);
    }
    return (dtype_size(a->input->type) == 2 || multiplies_codes(a->layer)) &&
           pays_to_join_inputs(from_last(&a->input->shape, 0), from_last(&b->input->shape, 0),
                               a->weights->shape.dims[0], skips_pixels);
}

/* Of a branch with one tap: the pixels that it reads. */
static Prim *pixels_read(Program *p, const Branch *branch)
{
    Prim *x = branch->input;
    for (int axis = 1; axis < x->shape.rank - 1; axis++)
        x = prim_slice(p, x, axis, 0, branch->affine.sums->shape.dims[axis], branch->conv.strides[axis - 1]);
    return x;
}

static Prim *scale_of(Program *p, const Branch *branch)
{
    return branch->affine.scale ? branch->affine.scale : prim_number(p, KILN_F32, 1);
}

/* The larger scale of each filter stays outside the product, so that the weights keep their range. Null for none. */
static Prim *common_scale(Program *p, const Branch *a, const Branch *b)
{
    if (!a->affine.scale && !b->affine.scale)
        return NULL;
    Prim *first = prim_unary(p, SCALAR_ABS, scale_of(p, a));
    Prim *larger = prim_binary(p, SCALAR_MAX, first, prim_unary(p, SCALAR_ABS, scale_of(p, b)));
    return prim_with_number(p, SCALAR_MAX, larger, 0x1p-100);
}

static Prim *scaled_weights(Program *p, const Branch *branch, Prim *common)
{
    Prim *weights = widen(p, branch->weights);
    if (!common)
        return weights;
    Prim *factors = prim_binary(p, SCALAR_DIV, scale_of(p, branch), common);
    return prim_binary(p, SCALAR_MUL, weights, along_axis(p, factors, 0, weights->shape.rank));
}

static Prim *by_matrix(Program *p, Prim *x, Prim *weights)
{
    Prim *rows = reshape_to(p, prim_cast(p, weights, x->type), SHAPE(weights->shape.dims[0], from_last(&x->shape, 0)));
    return prim_matmul(p, x, prim_move_axis(p, rows, 0, 1), x->type == KILN_I8 ? KILN_I32 : KILN_F32);
}

static Prim *summed_filters(Program *p, const Branch *outer, const Branch *inner, const int64_t *firsts, Prim *common)
{
    Prim *weights = scaled_weights(p, outer, common), *others = scaled_weights(p, inner, common);
    for (int axis = 1; axis < weights->shape.rank - 1; axis++) {
        const int64_t after = weights->shape.dims[axis] - others->shape.dims[axis] - firsts[axis - 1];
        others = pad_axis(p, others, axis, firsts[axis - 1], after, prim_number(p, KILN_F32, 0));
    }
    weights = prim_binary(p, SCALAR_ADD, weights, others);
    if (outer->affine.sums->kind == PRIM_MATMUL)
        return by_matrix(p, outer->input, weights);
    return prim_conv(p, outer->input, prim_cast(p, weights, outer->input->type), &outer->conv, KILN_F32);
}

static Prim *side_by_side(Program *p, const Branch *a, const Branch *b, Prim *common)
{
    const int last = (int)a->input->shape.rank - 1;
    Prim *inputs[2], *weights[2];
    for (int i = 0; i < 2; i++) {
        inputs[i] = pixels_read(p, i ? b : a);
        weights[i] = scaled_weights(p, i ? b : a, common);
    }
    return by_matrix(p, prim_concat(p, inputs, 2, last), prim_concat(p, weights, 2, last));
}

/* Codes cannot take up a factor as float weights can. kiln's quantizer ties the scales of layers that would gain. */
static bool have_equal_scales(Program *p, const Branch *a, const Branch *b)
{
    double difference;
    return is_number(p, prim_binary(p, SCALAR_SUB, scale_of(p, a), scale_of(p, b)), &difference) && difference == 0;
}

static Prim *codes_side_by_side(Program *p, const Branch *a, const Branch *b)
{
    const int last = (int)a->input->shape.rank - 1;
    Prim *x = prim_concat(p, (Prim *[]){pixels_read(p, a), pixels_read(p, b)}, 2, last);
    return prim_cast(p, by_matrix(p, x, prim_concat(p, (Prim *[]){a->weights, b->weights}, 2, last)), KILN_F32);
}

static Prim *summed_biases(Program *p, const Affine *a, const Affine *b)
{
    if (a->bias && b->bias)
        return prim_binary(p, SCALAR_ADD, a->bias, b->bias);
    return a->bias ? a->bias : b->bias;
}

Prim *merge_branches(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    Branch a, b;
    if (!is_map(prim, SCALAR_ADD) || r->rounds_every_step || !read_branch(r, prim->in[0], &a) ||
        !read_branch(r, prim->in[1], &b) || a.input->type != b.input->type)
        return prim;
    if (multiplies_codes(a.layer)) {
        if (!is_worth_joining(&a, &b) || !have_equal_scales(p, &a, &b))
            return prim;
        Prim *sums = codes_side_by_side(p, &a, &b);
        return prim_cast(p, scale_and_shift(p, sums, a.affine.scale, summed_biases(p, &a.affine, &b.affine)),
                         prim->type);
    }
    const Branch *outer = count_taps(&a) >= count_taps(&b) ? &a : &b, *inner = outer == &a ? &b : &a;
    int64_t firsts[MAX_SPATIAL_RANK] = {0};
    const bool is_nested = find_taps(outer, inner, firsts);
    if (is_nested ? !can_be_summed(p, a.weights, 2) || !can_be_summed(p, b.weights, 2) : !is_worth_joining(&a, &b))
        return prim;
    Prim *scale = common_scale(p, &a, &b), *bias = summed_biases(p, &a.affine, &b.affine);
    Prim *sums = is_nested ? summed_filters(p, outer, inner, firsts, scale) : side_by_side(p, &a, &b, scale);
    return prim_cast(p, scale_and_shift(p, sums, scale, bias), prim->type);
}
