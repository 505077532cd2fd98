/* Attention that stays decomposed writes and reads its scores a row at a time. Rows of 197 keys would go an element at
 * a time, and be copied for the second product, so hidden keys are added up to a multiple of 16. */
#include <math.h>

#include "passes/passes.h"

enum { ALIGNMENT = 16, LEAST_QUERIES = 32, DEEPEST = 12 };

typedef struct Padding {
    Rewriter *r;
    int64_t keys, padded_keys;
    bool has_softmax, has_product;
} Padding;

/* With zeros, or with more of the same if it only repeats along that axis. */
static Prim *lengthened(Program *p, Prim *x, int axis, int64_t extent)
{
    Shape whole = x->shape;
    whole.dims[axis] = extent;
    Prim *compact = prim_without_repeats(p, x);
    if (compact->shape.dims[axis] < x->shape.dims[axis])
        return prim_broadcast(p, compact, &whole);
    Shape rest = compact->shape;
    rest.dims[axis] = extent - x->shape.dims[axis];
    return prim_broadcast(p, prim_concat(p, (Prim *[]){compact, prim_fill(p, x->type, &rest, 0)}, 2, axis), &whole);
}

/* It is padded with the keys before its last axis, as it lies if it comes from a projection. */
static Prim *padded_keys(Program *p, Prim *transposed, int64_t extent)
{
    const int last = (int)transposed->shape.rank - 1;
    return prim_move_axis(p, lengthened(p, prim_move_axis(p, transposed, last, last - 1), last - 1, extent), last,
                          last - 1);
}

static Prim *with_more_keys(Padding *padding, Prim *x, int depth);

static Prim *padded_softmax(Padding *padding, const Prim *softmax, int depth)
{
    Program *p = padding->r->p;
    const uint32_t last = 1U << softmax->shape.rank >> 1;
    padding->has_softmax = true;
    Prim *scores = with_more_keys(padding, softmax->in[0]->in[0]->in[0], depth);
    if (!scores)
        return NULL;
    Prim *is_real = prim_binary(p, SCALAR_LESS, prim_iota(p, &SHAPE(padding->padded_keys), 0),
                                prim_integer(p, KILN_I64, padding->keys));
    Prim *narrow = scores; /* which is what gets stored */
    while (is_exact_cast(narrow) && dtype_is_float(narrow->in[0]->type) && dtype_size(narrow->in[0]->type) > 1)
        narrow = narrow->in[0];
    scores = prim_cast(p, prim_select(p, is_real, narrow, prim_number(p, narrow->type, -INFINITY)), scores->type);
    Prim *weights =
        prim_unary(p, SCALAR_EXP, prim_binary(p, SCALAR_SUB, scores, prim_reduce(p, SCALAR_MAX, scores, last)));
    return prim_binary(p, SCALAR_DIV, weights, prim_reduce(p, SCALAR_ADD, weights, last));
}

/* The same, with any values for the added keys. Null if that would compute something twice. */
static Prim *with_more_keys(Padding *padding, Prim *x, int depth)
{
    Program *p = padding->r->p;
    const int last = (int)x->shape.rank - 1;
    const bool is_spread = x->kind == PRIM_VIEW && shape_count(&x->in[0]->shape) < shape_count(&x->shape);
    if (x->is_constant || x->kind == PRIM_INPUT || (is_spread && x->attr.view.strides[last]))
        return lengthened(p, x, last, padding->padded_keys);
    if (depth == DEEPEST ||
        (!padding->has_softmax && use_count(padding->r, x) > 1 && !padding->r->decomposes_attention))
        return NULL;
    if (is_softmax(x))
        return in_place_of(padding->r, x, padded_softmax(padding, x, depth + 1));
    if (x->kind == PRIM_MATMUL) {
        padding->has_product = true;
        return in_place_of(padding->r, x,
                           prim_matmul(p, x->in[0], padded_keys(p, x->in[1], padding->padded_keys), x->type));
    }
    if (x->kind != PRIM_MAP && !(is_reshape(x) && from_last(&x->in[0]->shape, 0) == padding->keys))
        return NULL;
    Prim *in[3] = {0};
    for (int i = 0; i < x->in_count; i++)
        if (!(in[i] = with_more_keys(padding, x->in[i], depth + 1)))
            return NULL;
    if (x->kind == PRIM_MAP)
        return prim_rebuild(p, x, in);
    Shape shape = x->shape;
    shape.dims[last] = padding->padded_keys;
    return prim_reshape(p, in[0], &shape);
}

/* Whether only casts, reshapes, constant factors and a guard against NaN lie between a softmax and `x`, so that a
 * weight of 0 stays finite. */
static bool follows_softmax(const Prim *x)
{
    for (int depth = 0; depth < DEEPEST; depth++) {
        if (is_softmax(x))
            return true;
        const bool scales = (is_map(x, SCALAR_MUL) || is_map(x, SCALAR_DIV)) && x->in[1]->is_constant &&
                            shape_count(&under_views(x->in[1])->shape) == 1;
        if (is_map(x, SCALAR_SELECT) && x->in[1]->is_constant)
            x = x->in[2];
        else if (scales || is_reshape(x) || (x->kind == PRIM_MAP && scalar_changes_type(x->attr.op)))
            x = x->in[0];
        else
            return false;
    }
    return false;
}

Prim *pad_keys(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_MATMUL || prim->in[1]->is_constant || from_last(&prim->shape, 1) < LEAST_QUERIES)
        return prim;
    const int64_t keys = from_last(&prim->in[0]->shape, 0);
    if (keys % ALIGNMENT == 0 || keys == 1 || !follows_softmax(prim->in[0]))
        return prim;
    Padding padding = {r, keys, round_up(keys, ALIGNMENT)};
    Prim *weights = with_more_keys(&padding, prim->in[0], 0);
    if (!weights || !padding.has_product)
        return prim;
    Prim *values = lengthened(r->p, prim->in[1], (int)prim->in[1]->shape.rank - 2, padding.padded_keys);
    return prim_matmul(r->p, weights, values, prim->type);
}
