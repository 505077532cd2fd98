/* A layer after a LayerNorm can read the norm's input instead. The gains go into the weights, and with each column's
 * mean taken out of those, so does the centring. One factor for each row is left, for the epilogue.
 *
 * Rounding the new weights lets a part of each row's mean through, about as much as rounding the row itself to 16 bits
 * already has. That is also why one pass gives the variance well enough. So wider or exact inputs keep their norms. */
#include <math.h>

#include "passes/passes.h"
#include "passes/row_norms.h"

/* With fewer, the norm is a prologue. The weights are the same either way, so an engine keeps one copy of them. */
enum { FEWEST_ROWS = 32 };

/* ---- Which norms. All these primitives are of the old program. ---- */

static const Prim *under_reshapes(const Prim *prim)
{
    while (only_regroups_rows(prim))
        prim = prim->in[0];
    return prim;
}

static bool adds_to_a_product(const Prim *sum, const Prim *residual)
{
    const Prim *other = is_map(sum, SCALAR_ADD) ? sum->in[sum->in[0] == residual] : sum;
    while (is_loose_cast(other) || (other->kind == PRIM_MAP && other->in_count == 2 && other->in[1]->is_constant))
        other = other->in[0];
    return is_map(sum, SCALAR_ADD) && other->kind == PRIM_MATMUL;
}

typedef struct Readers {
    int layers, residuals, others;
} Readers;

static void count_readers(const Rewriter *r, const Prim *prim, Readers *counts)
{
    const Prims readers = original_readers(r, prim);
    for (int i = 0; i < readers.count; i++) {
        const Prim *reader = readers.items[i];
        if (reader && only_regroups_rows(reader))
            count_readers(r, reader, counts);
        else if (reader && is_float_layer(reader))
            counts->layers++;
        else if (reader && adds_to_a_product(reader, prim))
            counts->residuals++;
        else
            counts->others++;
    }
}

static Prim *columns_of(Rewriter *r, const Prim *constant)
{
    return constant ? column_constant(r->p, rewritten(r, constant)) : NULL;
}

/* Others would take the weights out of the range in which FP16 is precise. */
static bool are_usual_gains(Rewriter *r, const Prim *gains)
{
    const double furthest = 32;
    const Tensor *values = prim_value(r->p, columns_of(r, gains));
    double mean = 0;
    for (int64_t i = 0; i < values->shape.dims[0]; i++)
        mean += fabs(tensor_get(values, i)) / (double)values->shape.dims[0];
    return mean >= 1 / furthest && mean <= furthest;
}

/* Nothing may need the norm in memory. A residual sum computes it again, in its product's epilogue. */
static bool is_foldable(Rewriter *r, const Prim *prim, LayerNorm *norm)
{
    if (dtype_size(prim->type) != 2 || prim->kind != PRIM_MAP || !match_layer_norm(prim, norm) ||
        norm->x->type != prim->type)
        return false;
    const Prim *source = norm->x;
    while (source->kind == PRIM_VIEW && keeps_last_axis(source, from_last(&source->shape, 0)) &&
           shape_count(&source->shape) == shape_count(&source->in[0]->shape))
        source = source->in[0];
    Readers readers = {0};
    count_readers(r, prim, &readers);
    const bool was_rounded = source->kind == PRIM_MAP || is_contraction(source);
    return was_rounded && readers.layers && readers.residuals <= 1 && !readers.others &&
           (!norm->gain || are_usual_gains(r, norm->gain));
}

/* ---- The new form ---- */

typedef struct Statistics {
    Prim *x, *mean, *factor; /* in FP32 */
} Statistics;

static bool has_many_rows(const Rewriter *r, const LayerNorm *norm)
{
    return r->assumes_large || shape_count(&norm->x->shape) / from_last(&norm->x->shape, 0) >= FEWEST_ROWS;
}

static Prim *row_mean(Program *p, Prim *x)
{
    Prim *sum = prim_reduce(p, SCALAR_ADD, x, 1U << (x->shape.rank - 1));
    return prim_with_number(p, SCALAR_MUL, sum, 1 / (double)from_last(&x->shape, 0));
}

/* 0 for a row that varies by no more than its last bit, which so gives the bias alone; and soon after that, 1. A
 * comparison would cost the epilogue its quick activations. */
static Prim *liveliness(Program *p, Prim *variance, Prim *mean_squared)
{
    const double last_bit_squared = 0x1p-20, tiny = 1e-30;
    Prim *noise =
        prim_with_number(p, SCALAR_ADD, prim_with_number(p, SCALAR_MUL, mean_squared, last_bit_squared), tiny);
    Prim *excess = prim_with_number(p, SCALAR_SUB, prim_binary(p, SCALAR_DIV, variance, noise), 1);
    return prim_with_number(p, SCALAR_MIN, prim_with_number(p, SCALAR_MAX, excess, 0), 1);
}

static Statistics statistics_of(Rewriter *r, const LayerNorm *norm)
{
    Program *p = r->p;
    Prim *x = prim_cast(p, rewritten(r, norm->x), KILN_F32), *mean = row_mean(p, x);
    Prim *mean_squared = prim_binary(p, SCALAR_MUL, mean, mean);
    Prim *variance = prim_binary(p, SCALAR_SUB, row_mean(p, prim_binary(p, SCALAR_MUL, x, x)), mean_squared);
    Prim *guarded =
        prim_binary(p, SCALAR_ADD, prim_with_number(p, SCALAR_MAX, variance, 0), columns_of(r, norm->epsilon));
    Prim *deviation = prim_unary(p, SCALAR_SQRT, guarded);
    return (Statistics){x, mean, prim_binary(p, SCALAR_DIV, liveliness(p, variance, mean_squared), deviation)};
}

static Prim *from_statistics(Rewriter *r, const LayerNorm *norm)
{
    Program *p = r->p;
    const Statistics rows = statistics_of(r, norm);
    Prim *standardized = prim_binary(p, SCALAR_MUL, prim_binary(p, SCALAR_SUB, rows.x, rows.mean), rows.factor);
    Prim *y = scale_and_shift(p, standardized, columns_of(r, norm->gain), columns_of(r, norm->bias));
    return prim_cast(p, y, norm->x->type);
}

/* What fold-affine has left after a layer, as far as it is one number, such as a GELU's half, and then a bias. */
typedef struct Tail {
    const Prim *end;
    Prim *number, *bias; /* either may be null */
} Tail;

static Tail tail_of(Rewriter *r, const Prim *layer)
{
    Tail tail = {layer};
    const Prim *scaled = column_step_after(r, layer, SCALAR_MUL);
    double number;
    if (scaled && is_number(r->p, columns_of(r, scaled->in[1]), &number))
        tail = (Tail){scaled, prim_number(r->p, KILN_F32, number)};
    const Prim *sum = column_step_after(r, tail.end, SCALAR_ADD);
    return sum ? (Tail){sum, tail.number, columns_of(r, sum->in[1])} : tail;
}

/* In FP32. */
static Prim *folded_layer(Rewriter *r, const Prim *layer, const LayerNorm *norm, const Tail *tail)
{
    Program *p = r->p;
    Prim *bias = tail->bias;
    Prim *given = prim_cast(p, prim_move_axis(p, rewritten(r, layer->in[1]), 1, 0), KILN_F32);
    Prim *weights = scale_and_shift(p, given, columns_of(r, norm->gain), NULL);
    weights = prim_binary(p, SCALAR_SUB, weights, row_mean(p, weights));
    weights = prim_move_axis(p, prim_cast(p, weights, norm->x->type), 0, 1);
    if (norm->bias) {
        Prim *shift = prim_reduce(p, SCALAR_ADD, prim_binary(p, SCALAR_MUL, given, columns_of(r, norm->bias)), 2);
        bias = scale_and_shift(p, prim_reshape(p, shift, &SHAPE(given->shape.dims[0])), tail->number, bias);
    }
    Prim *x = prim_cast(p, rewritten(r, has_many_rows(r, norm) ? norm->x : norm->standardized), norm->x->type);
    Prim *sums = prim_matmul(p, prim_reshape(p, x, &layer->in[0]->shape), weights, KILN_F32);
    if (!has_many_rows(r, norm))
        return scale_and_shift(p, sums, tail->number, bias);
    Shape rows = layer->shape;
    rows.dims[rows.rank - 1] = 1;
    Prim *factors = scale_and_shift(p, statistics_of(r, norm).factor, tail->number, NULL);
    return scale_and_shift(p, sums, prim_reshape(p, factors, &rows), bias);
}

/* An FP8 layer comes with its norm folded (precision/quantize/folded_norms.c), and with one scale for all columns. */
static Prim *with_scale_in_row_factors(Rewriter *r, Prim *prim)
{
    if (!is_map(prim, SCALAR_MUL) || prim->type != KILN_F32 || !prim->in[1]->is_constant ||
        !is_map(prim->in[0], SCALAR_MUL) || use_count(r, prim->in[0]) > 1)
        return prim;
    Prim *sums = prim->in[0]->in[0], *factors = prim->in[0]->in[1];
    if (sums->kind != PRIM_MATMUL || sums->in[0]->type != KILN_E4M3 || !is_same_along_rows(factors))
        return prim;
    /* Scaled apart for several layers, the factors would need a kernel of their own. */
    const bool are_shared = use_count(r, factors) > 1 || use_count(r, factors->in[0]) > 1;
    double scale;
    if (are_shared || !is_number(r->p, prim->in[1], &scale))
        return prim;
    Prim *by_row = prim_slice(r->p, factors, (int)prim->shape.rank - 1, 0, 1, 1);
    return prim_binary(r->p, SCALAR_MUL, sums, prim_with_number(r->p, SCALAR_MUL, by_row, scale));
}

Prim *fold_norms(Rewriter *r, Prim *prim)
{
    const Prim *last = r->original, *layer = is_map(last, SCALAR_ADD) ? last->in[0] : last;
    layer = is_map(layer, SCALAR_MUL) ? layer->in[0] : layer;
    LayerNorm norm;
    if (r->rounds_every_step)
        return prim;
    if (is_foldable(r, last, &norm))
        return has_many_rows(r, &norm) ? prim_reshape(r->p, from_statistics(r, &norm), &prim->shape) : prim;
    if (!is_float_layer(layer) || !is_foldable(r, under_reshapes(layer->in[0]), &norm))
        return with_scale_in_row_factors(r, prim);
    const Tail tail = tail_of(r, layer);
    return last == tail.end ? prim_cast(r->p, folded_layer(r, layer, &norm, &tail), prim->type) : prim;
}
