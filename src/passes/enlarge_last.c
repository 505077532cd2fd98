/* A layer mixes channels and an enlargement mixes pixels, so the layer can go first, on fewer pixels. A layer of a
 * concatenation is the sum of a layer of each piece. */
#include "passes/passes.h"

enum { DEEPEST = 14, LARGEST_TABLE = 1 << 16 };

static bool is_same_for_all_channels(const Prim *x)
{
    return x->is_constant && x->kind == PRIM_VIEW && !x->attr.view.strides[x->shape.rank - 1];
}

static bool are_multiples(Program *p, Prim *offsets, int64_t width)
{
    if (offsets->kind == PRIM_VIEW)
        return are_multiples(p, offsets->in[0], width);
    if (is_outer_sum(offsets))
        return are_multiples(p, offsets->in[0], width) && are_multiples(p, offsets->in[1], width);
    if (shape_count(&offsets->shape) > LARGEST_TABLE)
        return false;
    const Tensor *values = prim_value(p, offsets);
    bool are = true;
    for (int64_t i = 0; i < shape_count(&values->shape); i++)
        are &= tensor_get_integer(values, i) % width == 0;
    return are;
}

/* Whether each pixel of x is a multiple of one of its first operand's. */
static bool takes_pixels(Program *p, const Prim *x)
{
    const int64_t width = from_last(&x->shape, 0);
    if (x->kind == PRIM_VIEW)
        return keeps_last_axis(x, width) && shape_count(&x->in[0]->shape) <= shape_count(&x->shape);
    if (x->kind == PRIM_GATHER)
        return keeps_last_axis(x, width) && is_same_for_all_channels(x->in[1]) && are_multiples(p, x->in[1], width);
    return is_loose_cast(x) || (is_map(x, SCALAR_MUL) && is_same_for_all_channels(x->in[1]));
}

/* The furthest tensor of that type whose pixels x's are weighted sums of. Null if there is none. */
static Prim *image_under(Program *p, Prim *x, DType type, int depth)
{
    Prim *image = NULL;
    if (depth < DEEPEST && (takes_pixels(p, x) || (is_map(x, SCALAR_ADD) && !x->in[1]->is_constant)))
        image = image_under(p, x->in[0], type, depth + 1);
    if (image && is_map(x, SCALAR_ADD) && image_under(p, x->in[1], type, depth + 1) != image)
        image = NULL;
    const bool is_no_larger = !image || shape_count(&x->shape) <= shape_count(&image->shape);
    return x->type == type && is_no_larger ? x : image;
}

static Prim *small_image(Rewriter *r, Prim *x)
{
    Prim *image = use_count(r, x) == 1 ? image_under(r->p, x, x->type, 0) : x;
    return !image->is_constant && 2 * shape_count(&image->shape) <= shape_count(&x->shape) ? image : NULL;
}

/* ---- The same enlargement, of the layer's result ---- */

static Prim *scaled_offsets(Program *p, Prim *offsets, int64_t from, int64_t to)
{
    if (offsets->kind == PRIM_VIEW)
        return prim_view(p, scaled_offsets(p, offsets->in[0], from, to), &offsets->shape, &offsets->attr.view);
    if (is_outer_sum(offsets))
        return prim_binary(p, SCALAR_ADD, scaled_offsets(p, offsets->in[0], from, to),
                           scaled_offsets(p, offsets->in[1], from, to));
    Prim *pixels = prim_binary(p, SCALAR_DIV, offsets, prim_integer(p, KILN_I64, from));
    return prim_binary(p, SCALAR_MUL, pixels, prim_integer(p, KILN_I64, to));
}

static Prim *first_channel(Program *p, Prim *x)
{
    return prim_slice(p, x, (int)x->shape.rank - 1, 0, 1, 1);
}

/* In FP32. */
static Prim *enlarged_like(Program *p, const Prim *x, const Prim *image, Prim *result)
{
    if (x == image)
        return prim_cast(p, result, KILN_F32);
    Prim *inner = enlarged_like(p, x->in[0], image, result);
    if (is_loose_cast(x))
        return inner;
    if (is_map(x, SCALAR_ADD))
        return prim_binary(p, SCALAR_ADD, inner, enlarged_like(p, x->in[1], image, result));
    if (is_map(x, SCALAR_MUL))
        return prim_binary(p, SCALAR_MUL, inner, prim_cast(p, first_channel(p, x->in[1]), KILN_F32));
    const int64_t width = from_last(&result->shape, 0);
    const RowView view = with_width(x, width);
    if (x->kind == PRIM_VIEW)
        return prim_view(p, inner, &view.shape, &view.access);
    Prim *offsets = scaled_offsets(p, first_channel(p, x->in[1]), from_last(&x->shape, 0), width);
    return prim_gather(p, inner, offsets, &view.shape, &view.access);
}

Prim *enlarge_last(Rewriter *r, Prim *prim)
{
    if (!is_float_layer(prim) || r->rounds_every_step)
        return prim;
    Program *p = r->p;
    Prim *x = prim->in[0];
    const int last = (int)x->shape.rank - 1;
    if (use_count(r, x) > 1)
        return prim;
    const bool is_joined = x->kind == PRIM_CONCAT && x->attr.axis == last;
    Prim **pieces = is_joined ? x->in : &x;
    const int count = is_joined ? x->in_count : 1;
    int64_t enlarged_width = 0;
    for (int i = 0; i < count; i++)
        enlarged_width += small_image(r, pieces[i]) ? pieces[i]->shape.dims[last] : 0;
    if (prim->shape.dims[last] > 2 * enlarged_width)
        return prim;

    Prims others = {0}, other_weights = {0};
    Prim *sum = NULL;
    for (int64_t i = 0, start = 0; i < count; start += pieces[i++]->shape.dims[last]) {
        Prim *weights = prim_slice(p, prim->in[1], 0, start, pieces[i]->shape.dims[last], 1);
        Prim *image = small_image(r, pieces[i]);
        if (image) {
            Prim *term = enlarged_like(p, pieces[i], image, prim_matmul(p, image, weights, x->type));
            sum = sum ? prim_binary(p, SCALAR_ADD, sum, term) : term;
        } else {
            PUSH(p->arena, others, pieces[i]);
            PUSH(p->arena, other_weights, weights);
        }
    }
    if (others.count) {
        Prim *rest = prim_matmul(p, prim_concat(p, others.items, others.count, last),
                                 prim_concat(p, other_weights.items, others.count, 0), x->type);
        sum = prim_binary(p, SCALAR_ADD, sum, prim_cast(p, rest, KILN_F32));
    }
    return prim_cast(p, sum, prim->type);
}
