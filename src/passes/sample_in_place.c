/* Deformable attention cuts its values into an image for each level and head, samples those, joins the samples and sums
 * them. Here each sample reads the values where they lie, and the sum is written out term by term. All of it is then
 * one map. */
#include "ops/compose.h"
#include "passes/passes.h"

/* ---- Through views of the image ---- */

/* Makes `planes` read a view's operand, splitting axes if it must, though not the plane's own. */
static bool read_through(Planes *planes, const Prim *view)
{
    Planes result = *planes;
    if (!access_compose(&planes->shape, &planes->access, &view->shape, &view->attr.view, &result.access)) {
        if (!split_to_compose(&planes->shape, &planes->access, view, &result.shape))
            return false;
        const Access dense = access_dense(&result.shape);
        Access split;
        access_compose(&result.shape, &dense, &planes->shape, &planes->access, &split);
        access_compose(&result.shape, &split, &view->shape, &view->attr.view, &result.access);
    }
    for (int back = 0; back < 2; back++)
        if (from_last(&result.shape, back) != from_last(&planes->shape, back))
            return false;
    *planes = result;
    return true;
}

/* Channels that lie apart waste most of each sector, so a copy that brings them together pays unless samples are few.
 */
static bool is_better_than_a_copy(const Prim *sample, const Planes *planes)
{
    enum { SECTOR_ELEMENTS = 16 };
    const int64_t channels = planes->shape.rank - 3;
    return planes->shape.dims[channels] == 1 || planes->access.strides[channels] == 1 ||
           SECTOR_ELEMENTS * shape_count(&sample->shape) < shape_count(&sample->in[0]->shape);
}

static Prim *sample_through_views(Program *p, Prim *sample)
{
    Prim *best = sample->in[0];
    Planes planes = planes_of(sample), chosen = planes;
    for (Prim *data = best; data->kind == PRIM_VIEW; data = data->in[0]) {
        if (data->is_constant || !read_through(&planes, data))
            break;
        if (is_better_than_a_copy(sample, &planes)) {
            best = data->in[0];
            chosen = planes;
        }
    }
    if (best == sample->in[0])
        return sample;
    Plane plane = sample->attr.sample.plane;
    for (int axis = 1; axis >= 0; axis--) {
        chosen.shape.dims[--chosen.shape.rank] = 0;
        plane.strides[axis] = chosen.access.strides[chosen.shape.rank];
    }
    Prim *y = prim_reshape(p, sample->in[1], &chosen.shape), *x = prim_reshape(p, sample->in[2], &chosen.shape);
    return prim_reshape(p, prim_sample(p, best, y, x, &chosen.shape, &chosen.access, plane), &sample->shape);
}

/* ---- Short sums ---- */

enum { MOST_TERMS = 32, DEEPEST = 12 };

/* Whether x is made of samples that nothing else reads. */
static bool has_samples(const Rewriter *r, const Prim *x, int depth)
{
    if (x->is_constant || use_count(r, x) > 1 || depth == DEEPEST)
        return false;
    bool has = x->kind == PRIM_SAMPLE;
    if (x->kind == PRIM_VIEW || x->kind == PRIM_MAP || x->kind == PRIM_CONCAT)
        for (int i = 0; i < x->in_count; i++)
            has |= has_samples(r, x->in[i], depth + 1);
    return has;
}

typedef struct Terms {
    const Rewriter *r;
    Shape space;  /* of each */
    Shape better; /* after a failure, a finer space to try; or else the same */
    int channels; /* the axis along which the samples lie side by side, if one was found */
} Terms;

/* The elements of x that an access reads, computed for those alone. Null on failure. */
static Prim *term_of(Terms *terms, Prim *x, const Access *access, int depth)
{
    Program *p = terms->r->p;
    if (!has_samples(terms->r, x, depth))
        return prim_view(p, x, &terms->space, access);
    Access inner;
    if (x->kind == PRIM_CONCAT) {
        Prim *piece = only_piece_read(&terms->space, access, x, &inner);
        return piece ? term_of(terms, piece, &inner, depth + 1) : NULL;
    }
    if (x->kind != PRIM_MAP && !access_compose(&terms->space, access, &x->shape, &x->attr.view, &inner)) {
        Shape split;
        if (split_to_compose(&terms->space, access, x, &split))
            terms->better = split;
        return NULL;
    }
    if (x->kind == PRIM_VIEW)
        return term_of(terms, x->in[0], &inner, depth + 1);
    Prim *in[MAX_OPERANDS] = {0};
    for (int i = x->kind == PRIM_SAMPLE; i < x->in_count; i++) {
        in[i] = term_of(terms, x->in[i], access, depth + 1);
        if (!in[i])
            return NULL;
    }
    if (x->kind == PRIM_MAP)
        return prim_rebuild(p, x, in);
    for (int axis = 0; axis < terms->space.rank; axis++)
        if (inner.strides[axis] == 1)
            terms->channels = axis;
    Prim *sample = prim_sample(p, x->in[0], in[1], in[2], &terms->space, &inner, x->attr.sample.plane);
    prim_add_origins(p, sample, &x->origins);
    return sample;
}

/* `order` lists the reduction's results over the terms' space. */
static Prim *sum_of_terms(Terms *terms, const Prim *reduce, const Access *order)
{
    Program *p = terms->r->p;
    Prim *x = reduce->in[0], *sum = NULL;
    const Access dense = access_dense(&x->shape);
    Access kept = dense, access;
    Shape reduced = x->shape;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        reduced.dims[axis] /= reduce->shape.dims[axis];
        kept.strides[axis] = reduce->shape.dims[axis] > 1 ? dense.strides[axis] : 0;
    }
    if (!access_compose(&terms->space, order, &reduce->shape, &kept, &access))
        return NULL;
    for (int64_t i = 0; i < shape_count(&reduced); i++) {
        access.offset = access_offset(&dense, &reduced, i);
        Prim *term = widen(p, term_of(terms, x, &access, 0));
        if (!term)
            return NULL;
        sum = sum ? prim_binary(p, SCALAR_ADD, sum, term) : term;
    }
    return prim_cast(p, sum, reduce->type);
}

/* With the channels last, a thread samples a run of them at once. */
static Prim *with_channels_last(Terms *terms, const Prim *reduce, Prim *sum)
{
    const int channels = terms->channels, last = (int)terms->space.rank - 1;
    const Prim *moved = prim_move_axis(terms->r->p, sum, channels, last);
    if (moved == sum || moved->kind != PRIM_VIEW || moved->in[0] != sum)
        return sum;
    terms->space = moved->shape;
    Prim *again = sum_of_terms(terms, reduce, &moved->attr.view);
    return again ? prim_move_axis(terms->r->p, again, last, channels) : sum;
}

static Prim *unroll_sum(const Rewriter *r, Prim *reduce)
{
    if (reduce->attr.reduce.op != SCALAR_ADD ||
        shape_count(&reduce->in[0]->shape) > MOST_TERMS * shape_count(&reduce->shape) ||
        !has_samples(r, reduce->in[0], 0))
        return reduce;
    Terms terms = {r, .better = reduce->shape};
    while (terms.better.rank > terms.space.rank) {
        terms.space = terms.better;
        terms.channels = (int)terms.space.rank - 1;
        const Access dense = access_dense(&terms.space);
        Prim *sum = sum_of_terms(&terms, reduce, &dense);
        if (sum)
            return prim_reshape(r->p, with_channels_last(&terms, reduce, sum), &reduce->shape);
    }
    return reduce;
}

Prim *sample_in_place(Rewriter *r, Prim *prim)
{
    if (prim->kind == PRIM_SAMPLE)
        return sample_through_views(r->p, prim);
    return prim->kind == PRIM_REDUCE ? unroll_sum(r, prim) : prim;
}
