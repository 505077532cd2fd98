/* A rotary embedding joins two halves, each of which is made from the other half of its input. Here it becomes maps of
 * the input and of a view of it with the halves swapped. Where a norm comes before, the norm's last steps are repeated
 * on the swapped view, so that the norm and the rotation are one kernel. */
#include "passes/passes.h"

enum { DEEPEST = 8 };

/* The two halves of a concatenation, as one tensor that has an axis of 2 before the joined one. */
typedef struct Zipper {
    Program *p;
    int axis;
    Shape shape;
    bool follows_norm; /* some swapped view reads one */
} Zipper;

/* A view that spreads a computed value along its last axis, as a row's factor is spread. */
static bool is_spread(const Prim *prim)
{
    return prim->kind == PRIM_VIEW && from_last(&prim->shape, 0) > 1 && !prim->attr.view.strides[prim->shape.rank - 1];
}

/* Whether maps and views make it from such a value. */
static bool is_norm_tail(const Prim *prim, int depth)
{
    if (prim->is_constant || !prim->shape.rank || depth == DEEPEST ||
        (prim->kind != PRIM_MAP && prim->kind != PRIM_VIEW))
        return false;
    if (is_spread(prim))
        return true;
    for (int i = 0; i < prim->in_count; i++)
        if (is_norm_tail(prim->in[i], depth + 1))
            return true;
    return false;
}

static Prim *view_under_norm(Zipper *zipper, Prim *x, const Access *access)
{
    Access inner;
    if (!is_norm_tail(x, 0) || is_spread(x) ||
        (x->kind == PRIM_VIEW && !access_compose(&zipper->shape, access, &x->shape, &x->attr.view, &inner)))
        return prim_view(zipper->p, x, &zipper->shape, access);
    if (x->kind == PRIM_VIEW)
        return view_under_norm(zipper, x->in[0], &inner);
    Prim *in[3] = {0};
    for (int i = 0; i < x->in_count; i++)
        in[i] = view_under_norm(zipper, x->in[i], access);
    zipper->follows_norm = true;
    if (scalar_changes_type(x->attr.op))
        return prim_cast_by(zipper->p, x->attr.op, in[0], x->type);
    if (x->in_count == 3)
        return prim_select(zipper->p, in[0], in[1], in[2]);
    return x->in_count == 2 ? prim_binary(zipper->p, x->attr.op, in[0], in[1])
                            : prim_unary(zipper->p, x->attr.op, in[0]);
}

/* Null unless they read one tensor in the same way, from different starts. */
static Prim *zip_views(Zipper *zipper, Prim *a, Prim *b)
{
    const bool are_views = a->kind == PRIM_VIEW && b->kind == PRIM_VIEW && a->in[0] == b->in[0];
    if (!are_views && a != b)
        return NULL;
    const Access first = are_views ? a->attr.view : access_dense(&a->shape), second = are_views ? b->attr.view : first;
    Access both = {first.offset};
    for (int axis = 0; axis < a->shape.rank; axis++) {
        if (first.strides[axis] != second.strides[axis])
            return NULL;
        both.strides[axis + (axis >= zipper->axis)] = first.strides[axis];
    }
    both.strides[zipper->axis] = second.offset - first.offset;
    Prim *x = are_views ? a->in[0] : a;
    return second.offset < first.offset ? view_under_norm(zipper, x, &both)
                                        : prim_view(zipper->p, x, &zipper->shape, &both);
}

/* With the half of that number negated. */
static Prim *negate_half(const Zipper *zipper, Prim *x, int half)
{
    if (!x)
        return NULL;
    Tensor signs = program_table(zipper->p, x->type, &SHAPE(2));
    tensor_set(&signs, half, -1);
    tensor_set(&signs, 1 - half, 1);
    Access along = {0};
    along.strides[zipper->axis] = 1;
    return prim_binary(zipper->p, SCALAR_MUL, x,
                       prim_view(zipper->p, prim_constant(zipper->p, &signs), &zipper->shape, &along));
}

static bool is_sum(const Prim *prim)
{
    return is_map(prim, SCALAR_ADD) || is_map(prim, SCALAR_SUB);
}

static Prim *zip(Zipper *zipper, Prim *a, Prim *b, int depth);

/* Of two products, or of two sums or differences. `turned` takes the operands of `b` in the other order. */
static Prim *zip_operands(Zipper *zipper, Prim *a, Prim *b, bool turned, int depth)
{
    Prim *in[2];
    for (int i = 0; i < 2; i++) {
        in[i] = zip(zipper, a->in[i], b->in[i != turned], depth + 1);
        if (is_map(a, SCALAR_SUB) && i == 1)
            in[i] = negate_half(zipper, in[i], 0);
        if (is_map(b, SCALAR_SUB) && i != turned)
            in[i] = negate_half(zipper, in[i], 1);
        if (!in[i])
            return NULL;
    }
    return prim_binary(zipper->p, is_sum(a) ? SCALAR_ADD : SCALAR_MUL, in[0], in[1]);
}

/* Null unless both are the same arithmetic, but for signs, on views of the same tensors. */
static Prim *zip(Zipper *zipper, Prim *a, Prim *b, int depth)
{
    if (a->type != b->type || depth == DEEPEST)
        return NULL;
    Prim *both = zip_views(zipper, a, b);
    if (both)
        return both;
    if (is_map(a, SCALAR_NEGATE))
        return negate_half(zipper, zip(zipper, a->in[0], b, depth + 1), 0);
    if (is_map(b, SCALAR_NEGATE))
        return negate_half(zipper, zip(zipper, a, b->in[0], depth + 1), 1);
    if (a->kind != PRIM_MAP || b->kind != PRIM_MAP)
        return NULL;
    if (a->attr.op == b->attr.op && scalar_changes_type(a->attr.op)) {
        both = dtype_is_float(a->in[0]->type) ? zip(zipper, a->in[0], b->in[0], depth + 1) : NULL;
        return both ? prim_cast_by(zipper->p, a->attr.op, both, a->type) : NULL;
    }
    if (!(is_sum(a) && is_sum(b)) && !(is_map(a, SCALAR_MUL) && is_map(b, SCALAR_MUL)))
        return NULL;
    both = zip_operands(zipper, a, b, false, depth);
    return both ? both : zip_operands(zipper, a, b, true, depth);
}

/* A piece of a stack, without the axis that it was given for that. */
static Prim *unstacked(Prim *piece)
{
    return is_reshape(piece) && piece->in[0]->shape.rank == piece->shape.rank - 1 ? piece->in[0] : piece;
}

Prim *swap_halves(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_CONCAT || prim->in_count != 2 || prim->shape.rank >= MAX_MODEL_RANK ||
        !dtype_is_float(prim->type))
        return prim;
    Prim *a = unstacked(prim->in[0]), *b = unstacked(prim->in[1]);
    const int64_t length = shape_span(&prim->in[0]->shape, prim->attr.axis, prim->shape.rank);
    if (length == 1 || !shape_equal(&a->shape, &b->shape) || from_last(&a->shape, 0) != length)
        return prim;
    Zipper zipper = {r->p, (int)a->shape.rank - 1, a->shape};
    zipper.shape.dims[zipper.shape.rank++] = length;
    zipper.shape.dims[zipper.axis] = 2;
    Prim *both = zip(&zipper, a, b, 0);
    return both && zipper.follows_norm ? prim_reshape(r->p, both, &prim->shape) : prim;
}
