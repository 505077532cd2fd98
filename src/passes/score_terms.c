#include "passes/score_terms.h"

#include <math.h>

#include "primitives/attention.h"

enum { DEEPEST = 8 };
enum { LARGEST_BIAS = 1000 }; /* which leaves HIDING_GAP as good as whole */

static double constant_magnitude(Rewriter *r, const Prim *constant)
{
    void **memo = rule_memo(r, constant->fingerprint);
    if (!*memo)
        *memo = arena_copy(r->p->arena, &(double){tensor_largest_magnitude(constant->value)}, sizeof(double));
    return *(const double *)*memo;
}

/* A bound on the size of its elements. A matrix product counts as 1, since it is of the same kind as the scores. */
static double magnitude(Rewriter *r, const Prim *x, int depth)
{
    if (x->type == KILN_BOOL || x->kind == PRIM_MATMUL)
        return 1;
    if (x->kind == PRIM_CONSTANT)
        return constant_magnitude(r, x);
    if (x->kind == PRIM_VIEW || x->kind == PRIM_GATHER || (x->kind == PRIM_MAP && scalar_changes_type(x->attr.op)))
        return is_map(x, SCALAR_BIT_CAST) ? INFINITY : magnitude(r, x->in[0], depth);
    if (x->kind != PRIM_MAP || depth == DEEPEST)
        return INFINITY;
    double divisor;
    switch (x->attr.op) {
    case SCALAR_SIGMOID:
    case SCALAR_TANH:
        return 1;
    case SCALAR_NEGATE:
        return magnitude(r, x->in[0], depth + 1);
    case SCALAR_ADD:
    case SCALAR_SUB:
        return magnitude(r, x->in[0], depth + 1) + magnitude(r, x->in[1], depth + 1);
    case SCALAR_MUL:
        return magnitude(r, x->in[0], depth + 1) * magnitude(r, x->in[1], depth + 1);
    case SCALAR_DIV:
        return is_number(r->p, x->in[1], &divisor) ? magnitude(r, x->in[0], depth + 1) / fabs(divisor) : INFINITY;
    case SCALAR_SELECT:
        return magnitude(r, x->in[1], depth + 1) + magnitude(r, x->in[2], depth + 1);
    default:
        return INFINITY;
    }
}

static bool is_broadcast(const Prim *x)
{
    if (x->kind != PRIM_VIEW)
        return false;
    return shape_count(&x->in[0]->shape) < shape_count(&x->shape) || (is_reshape(x) && is_broadcast(x->in[0]));
}

/* The sum under x's reshapes and casts, if storing it would take more room than its operands do. Otherwise null. */
static const Prim *spreading_sum(const Prim *x, const Shape *scores)
{
    while (is_reshape(x) || is_loose_cast(x) || is_exact_cast(x))
        x = x->in[0];
    const bool spreads = is_map(x, SCALAR_ADD) && dtype_is_float(x->type) && !x->is_constant &&
                         (is_broadcast(x->in[0]) || is_broadcast(x->in[1]));
    return spreads && divides_like_scores(&x->shape, scores) ? x : NULL;
}

/* In the shape in which it needs no copy. */
static Prim *as_bias(Program *p, Term term, const Shape *scores)
{
    Prim *x = term.value;
    while ((is_reshape(x) && divides_like_scores(&x->in[0]->shape, scores)) ||
           (is_exact_cast(x) && dtype_size(x->in[0]->type) == 2 && dtype_is_float(x->in[0]->type)))
        x = x->in[0];
    if (!divides_like_scores(&x->shape, scores))
        x = prim_reshape(p, x, scores);
    return term.factor == 1 ? x : prim_with_number(p, SCALAR_MUL, prim_cast(p, x, KILN_F32), term.factor);
}

Prim *sum_of_biases(Program *p, Prim *a, Prim *b, const Shape *scores)
{
    const Shape *finer = a->shape.rank > b->shape.rank ? &a->shape : &b->shape;
    const DType type = a->type == b->type && a->is_constant && b->is_constant ? a->type : KILN_F32;
    if (!divides_like_scores(finer, scores))
        finer = scores;
    return prim_binary(p, SCALAR_ADD, prim_reshape(p, prim_cast(p, a, type), finer),
                       prim_reshape(p, prim_cast(p, b, type), finer));
}

/* Two constants are worth one read less if their sum still repeats, as Swin's does for each image. */
static void add_bias(Program *p, SortedTerms *sorted, Prim *bias, const Shape *scores)
{
    Prim **last = &sorted->biases[sorted->biases[1] != NULL];
    Prim *sum = *last ? sum_of_biases(p, *last, bias, scores) : bias;
    if (!*last || sorted->biases[1] || (sum->is_constant && is_broadcast(sum)))
        *last = sum;
    else
        sorted->biases[1] = bias;
}

static void add_term(Rewriter *r, SortedTerms *sorted, Term term, const Shape *scores, int depth)
{
    Program *p = r->p;
    const Prim *sum = depth < DEEPEST ? spreading_sum(term.value, scores) : NULL;
    if (sum) {
        for (int i = 0; i < 2; i++)
            add_term(r, sorted, (Term){sum->in[i], term.factor}, scores, depth + 1);
    } else if (fabs(term.factor) * magnitude(r, term.value, 0) <= LARGEST_BIAS) {
        add_bias(p, sorted, as_bias(p, term, scores), scores);
    } else {
        Prim *mask = prim_cast(p, term.value, KILN_F32);
        mask = prim_reshape(p, term.factor == 1 ? mask : prim_with_number(p, SCALAR_MUL, mask, term.factor), scores);
        sorted->mask = sorted->mask ? prim_binary(p, SCALAR_ADD, sorted->mask, mask) : mask;
    }
}

SortedTerms sort_terms(Rewriter *r, const Terms *terms, const Shape *scores)
{
    SortedTerms sorted = {0};
    for (int i = 0; i < terms->count; i++)
        add_term(r, &sorted, terms->items[i], scores, 0);
    return sorted;
}
