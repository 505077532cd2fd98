/* The rules for matrix products and convolutions. */
#include "plan/rewriter.h"

/* ---- Convolutions whose windows do not overlap ---- */

static bool has_separate_windows(const Prim *conv)
{
    const Convolution *steps = &conv->attr.conv;
    bool is_plain = steps->groups == 1 && conv->shape.rank * 2 - 2 <= MAX_RANK;
    for (int i = 0; i < conv->shape.rank - 2; i++) {
        const int64_t taps = conv->in[1]->shape.dims[i + 1];
        is_plain &=
            !steps->pads_before[i] && !steps->pads_after[i] && (taps - 1) * steps->dilations[i] < steps->strides[i];
    }
    /* A strided pixel is best read where it lies, which a product's rows cannot do. */
    const Shape *x = &conv->in[0]->shape, *w = &conv->in[1]->shape;
    return is_plain && (shape_span(w, 1, w->rank - 1) > 1 ||
                        shape_span(x, 1, x->rank - 1) == shape_span(&conv->shape, 1, x->rank - 1));
}

Prim *conv_as_matmul(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_CONV || !has_separate_windows(prim))
        return prim;
    Program *p = r->p;
    Prim *x = prim->in[0], *w = prim->in[1];
    const int last = (int)x->shape.rank - 1;
    const Access dense = access_dense(&x->shape);
    Shape windows = prim->shape, rows = prim->shape;
    Access access = {0, {dense.strides[0]}};
    windows.rank = 2 * (int64_t)last;
    for (int i = 1; i <= last; i++) {
        if (i < last)
            access.strides[i] = dense.strides[i] * prim->attr.conv.strides[i - 1];
        windows.dims[last - 1 + i] = w->shape.dims[i];
        access.strides[last - 1 + i] = dense.strides[i] * (i < last ? prim->attr.conv.dilations[i - 1] : 1);
    }
    Prim *a = prim_view(p, x, &windows, &access);
    /* An image in planes is read more quickly a plane at a time. */
    if (x->kind == PRIM_VIEW && x->attr.view.strides[last] > x->attr.view.strides[last - 1]) {
        a = prim_move_axis(p, a, 2 * last - 1, last);
        w = prim_move_axis(p, w, last, 1);
    }
    rows.dims[last] = shape_span(&w->shape, 1, w->shape.rank);
    w = prim_move_axis(p, prim_reshape(p, w, &SHAPE(w->shape.dims[0], rows.dims[last])), 0, 1);
    return prim_matmul(p, prim_reshape(p, a, &rows), w, prim->type);
}

/* ---- Products of dequantized operands ---- */

static bool is_linear_layer(const Prim *prim)
{
    return prim->kind == PRIM_MATMUL || prim->kind == PRIM_CONV;
}

static Prim *product_like(Program *p, const Prim *model, Prim *a, Prim *b, DType type)
{
    return model->kind == PRIM_CONV ? prim_conv(p, a, b, &model->attr.conv, type) : prim_matmul(p, a, b, type);
}

/* Asymmetric codes, less their zero points, need nine bits. FP16 holds those exactly, and pads them with true zeros. */
Prim *narrow_products(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    if (!is_linear_layer(prim) || !dtype_is_float(prim->type))
        return prim;
    const Scaled a = unscaled(p, prim->in[0], true);
    double a_scale;
    if ((a.values->type != KILN_E4M3 && !a.are_codes) || a.values == prim->in[0] || !is_number(p, a.scale, &a_scale))
        return prim;
    const Scaled b = unscaled(p, prim->in[1], false);
    Prim *b_scale = vector_along(p, b.scale, prim->kind == PRIM_CONV ? 0 : (int)b.scale->shape.rank - 1);
    if (!b_scale || (a.are_codes ? !b.are_codes : b.values->type != KILN_E4M3))
        return prim;
    const bool is_signed = a.values->type == KILN_I8 && b.values->type == KILN_I8;
    const DType type = is_signed || !a.are_codes ? a.values->type : KILN_F16;
    Prim *sums = product_like(p, prim, prim_cast(p, a.values, type), prim_cast(p, b.values, type),
                              is_signed ? KILN_I32 : KILN_F32);
    sums = prim_cast(p, sums, KILN_F32);
    return prim_cast(p, prim_binary(p, SCALAR_MUL, sums, prim_with_number(p, SCALAR_MUL, b_scale, a_scale)),
                     prim->type);
}

/* ---- Constant arithmetic after a product ---- */

/* sums * scale + bias, in FP32. The last two are vectors, or null. */
typedef struct Affine {
    Prim *sums, *scale, *bias;
    DType operand_type;
} Affine;

static Prim *affine_value(Program *p, const Affine *affine)
{
    Prim *scaled = affine->scale ? prim_binary(p, SCALAR_MUL, affine->sums, affine->scale) : affine->sums;
    return affine->bias ? prim_binary(p, SCALAR_ADD, scaled, affine->bias) : scaled;
}

static void affine_apply(Program *p, Affine *affine, ScalarOp op, Prim *constant)
{
    if (op == SCALAR_MUL || op == SCALAR_DIV)
        affine->scale = prim_binary(p, op, affine->scale ? affine->scale : prim_number(p, KILN_F32, 1), constant);
    if (affine->bias || op == SCALAR_ADD || op == SCALAR_SUB)
        affine->bias = prim_binary(p, op, affine->bias ? affine->bias : prim_number(p, KILN_F32, 0), constant);
}

static bool read_affine(Rewriter *r, Prim *x, bool is_last, Affine *affine)
{
    Program *p = r->p;
    if ((!is_last && use_count(r, x) > 1) || x->is_constant || !dtype_is_float(x->type) || x->type == KILN_F64)
        return false;
    if (is_contraction(x)) {
        *affine = (Affine){x->type == KILN_F32 ? x : product_like(p, x, x->in[0], x->in[1], KILN_F32),
                           .operand_type = x->in[0]->type};
        return true;
    }
    if (is_map(x, SCALAR_CAST) && x->type == KILN_F32 && x->in[0]->type == KILN_I32 && is_contraction(x->in[0])) {
        *affine = (Affine){x, .operand_type = x->in[0]->in[0]->type};
        return true;
    }
    if (is_loose_cast(x))
        return read_affine(r, x->in[0], false, affine);
    const bool commutes = is_map(x, SCALAR_ADD) || is_map(x, SCALAR_MUL);
    if (!commutes && !is_map(x, SCALAR_SUB) && !is_map(x, SCALAR_DIV))
        return false;
    const int which = commutes && x->in[0]->is_constant ? 0 : 1;
    Prim *constant = column_constant(p, x->in[which]);
    /* True FP32 keeps its divisions, so that a quotient which should be whole is. */
    if (!constant || !read_affine(r, x->in[1 - which], false, affine) ||
        (is_map(x, SCALAR_DIV) && dtype_size(affine->operand_type) > 2))
        return false;
    affine_apply(p, affine, x->attr.op, constant);
    return true;
}

Prim *fold_affine(Rewriter *r, Prim *prim)
{
    Affine affine;
    if (prim->kind != PRIM_MAP || prim->in_count != 2 || route_is(r->route, KNOB_ROUNDING, "every") ||
        !read_affine(r, prim, true, &affine))
        return prim;
    return prim_cast(r->p, affine_value(r->p, &affine), prim->type);
}

/* ---- Products that share their input ---- */

/* A product by a constant matrix, and the maps after it that a merged product can take along. All in the old program.
 */
typedef struct Branch {
    const Prim *product, *scale, *bias, *end;
    const Prim *casts[3];
    int cast_count;
} Branch;

static const Prim *sole_reader(const Rewriter *r, const Prim *original)
{
    const Prims readers = original_readers(r, original);
    return readers.count == 1 ? readers.items[0] : NULL;
}

static bool is_layer_on(const Prim *prim, const Prim *input)
{
    return prim && prim->kind == PRIM_MATMUL && prim->in[0] == input && prim->in[1]->is_constant &&
           prim->in[1]->shape.rank == 2;
}

static const Prim *take_constant_step(Rewriter *r, Branch *branch, ScalarOp op)
{
    const Prim *step = sole_reader(r, branch->end);
    if (!step || !is_map(step, op) || step->type != KILN_F32 || !step->in[1]->is_constant ||
        !column_constant(r->p, rewritten(r, step->in[1])))
        return NULL;
    branch->end = step;
    return step->in[1];
}

/* False if more maps follow, which a merge would push out of the product's kernel. */
static bool follow_branch(Rewriter *r, const Prim *product, Branch *branch)
{
    *branch = (Branch){product, .end = product};
    branch->scale = take_constant_step(r, branch, SCALAR_MUL);
    branch->bias = take_constant_step(r, branch, SCALAR_ADD);
    for (const Prim *next; (next = sole_reader(r, branch->end)) && next->kind == PRIM_MAP; branch->end = next) {
        if (!scalar_changes_type(next->attr.op) || branch->cast_count == COUNT_OF(branch->casts))
            return false;
        branch->casts[branch->cast_count++] = next;
    }
    const Prims readers = original_readers(r, branch->end);
    for (int i = 0; i < readers.count; i++)
        if (!readers.items[i] || readers.items[i]->kind != PRIM_MAP)
            return true;
    return false;
}

static bool end_alike(const Branch *a, const Branch *b)
{
    bool alike = a->product->type == b->product->type && a->cast_count == b->cast_count;
    for (int i = 0; alike && i < a->cast_count; i++)
        alike = a->casts[i]->attr.op == b->casts[i]->attr.op && a->casts[i]->type == b->casts[i]->type;
    return alike;
}

static Prim *columns_or(Rewriter *r, const Prim *constant, double neutral, int64_t width)
{
    return constant ? column_constant(r->p, rewritten(r, constant)) : prim_fill(r->p, KILN_F32, &SHAPE(width), neutral);
}

Prim *merge_products(Rewriter *r, Prim *prim)
{
    enum { MOST_MERGED = 8, LONGEST_BRANCH = 5 };
    Program *p = r->p;
    const Prim *product = r->original;
    for (int i = 0; i < LONGEST_BRANCH && product->kind == PRIM_MAP; i++)
        product = product->in[0];
    Branch own, other;
    if (product->kind != PRIM_MATMUL || !is_layer_on(product, product->in[0]) || !follow_branch(r, product, &own) ||
        own.end != r->original)
        return prim;
    const Prims readers = original_readers(r, product->in[0]);
    Prim *weights[MOST_MERGED], *scales[MOST_MERGED], *biases[MOST_MERGED];
    bool has_scale = false, has_bias = false;
    int count = 0;
    int64_t start = -1, width = 0;
    for (int i = readers.count - 1; i >= 0 && count < MOST_MERGED; i--) {
        if (!is_layer_on(readers.items[i], product->in[0]) || !follow_branch(r, readers.items[i], &other) ||
            !end_alike(&own, &other))
            continue;
        /* Joined as rows, which is how both back ends and most exporters keep weights. */
        weights[count] = prim_move_axis(p, rewritten(r, other.product->in[1]), 1, 0);
        scales[count] = columns_or(r, other.scale, 1, weights[count]->shape.dims[0]);
        biases[count] = columns_or(r, other.bias, 0, weights[count]->shape.dims[0]);
        has_scale |= other.scale != NULL;
        has_bias |= other.bias != NULL;
        start = other.product == product ? width : start;
        width += weights[count++]->shape.dims[0];
    }
    if (count < 2 || start < 0)
        return prim;
    Prim *all_weights = prim_move_axis(p, prim_concat(p, weights, count, 0), 0, 1);
    Prim *merged = affine_value(p, &(Affine){prim_matmul(p, rewritten(r, product->in[0]), all_weights, product->type),
                                             has_scale ? prim_concat(p, scales, count, 0) : NULL,
                                             has_bias ? prim_concat(p, biases, count, 0) : NULL});
    for (int i = 0; i < own.cast_count; i++)
        merged = prim_rebuild(p, own.casts[i], &merged);
    const int last = (int)prim->shape.rank - 1;
    return prim_slice(p, merged, last, start, prim->shape.dims[last], 1);
}
