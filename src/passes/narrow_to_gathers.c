/* Where only some rows of a tensor are gathered, as a detector's best proposals are, the layers that work on each row
 * for that gather alone are computed for those rows alone. */
#include "ops/compose.h"
#include "passes/passes.h"

enum { DEEPEST = 64 };

/* From tensors of [batch..., rows, columns]. */
typedef struct Choice {
    Prim *indices; /* [batch..., chosen, 1] */
    int axis;      /* of the rows */
    const Names *origins;
} Choice;

static bool is_integer(Program *p, Prim *x, int64_t value)
{
    Scalar found;
    return prim_is_uniform(p, x, &found) && found.integer == value;
}

/* The index of each row that it takes, which is known to be in range. Null if it takes anything but whole rows. */
static Prim *row_indices(Program *p, const Prim *gather)
{
    const Shape *whole = &gather->in[0]->shape;
    const int axis = (int)whole->rank - 2;
    if (axis < 0 || gather->shape.rank != whole->rank)
        return NULL;
    Shape expected = *whole;
    expected.dims[axis] = gather->shape.dims[axis];
    Access access = access_dense(whole);
    access.strides[axis] = 0;
    if (!shape_equal(&expected, &gather->shape) || !access_equal(&access, &gather->attr.view))
        return NULL;
    Prim *offsets = gather->in[1], *scaled = offsets->kind == PRIM_VIEW ? offsets->in[0] : offsets;
    const int64_t width = from_last(whole, 0);
    if (width > 1 && (offsets == scaled || offsets->attr.view.strides[axis + 1] || !is_map(scaled, SCALAR_MUL) ||
                      !is_integer(p, scaled->in[1], width)))
        return NULL;
    Prim *indices = width > 1 ? scaled->in[0] : scaled;
    const Prim *checked = indices->kind == PRIM_VIEW ? indices->in[0] : indices;
    if (!is_map(checked, SCALAR_CHECK_INDEX) || !is_integer(p, checked->in[1], whole->dims[axis]))
        return NULL;
    if (offsets != scaled)
        indices = prim_view(p, indices, &offsets->shape, &offsets->attr.view);
    return prim_slice(p, indices, axis + 1, 0, 1, 1);
}

/* How many of its first operands have its rows, if it is computed for one reader and a row at a time; otherwise 0. */
static int operands_by_row(const Rewriter *r, const Prim *x, int depth)
{
    if (x->is_constant || use_count(r, x) > 1 || depth == DEEPEST || is_map(x, SCALAR_CHECK_INDEX))
        return 0;
    if (x->kind == PRIM_MAP)
        return x->in_count;
    return x->kind == PRIM_MATMUL && x->in[1]->shape.rank == 2;
}

static bool has_layer(const Rewriter *r, const Prim *x, int depth)
{
    for (int i = 0; i < operands_by_row(r, x, depth); i++)
        if (x->kind == PRIM_MATMUL || has_layer(r, x->in[i], depth + 1))
            return true;
    return false;
}

static Prim *chosen_rows(const Rewriter *r, const Choice *choice, Prim *x, int depth)
{
    Program *p = r->p;
    const int count = operands_by_row(r, x, depth);
    if (count) {
        Prim *in[MAX_OPERANDS];
        for (int i = 0; i < x->in_count; i++)
            in[i] = i < count ? chosen_rows(r, choice, x->in[i], depth + 1) : x->in[i];
        return prim_rebuild(p, x, in);
    }
    Shape shape = choice->indices->shape;
    shape.dims[choice->axis + 1] = from_last(&x->shape, 0);
    Access access = x->kind == PRIM_VIEW ? x->attr.view : access_dense(&x->shape);
    Prim *data = x->kind == PRIM_VIEW ? x->in[0] : x;
    const int64_t pitch = access.strides[choice->axis];
    access.strides[choice->axis] = 0;
    if (!pitch)
        return prim_view(p, data, &shape, &access);
    Prim *offsets = with_integer(p, SCALAR_MUL, choice->indices, pitch);
    Prim *rows = prim_gather(p, data, offsets, &shape, &access);
    prim_add_origins(p, offsets, choice->origins);
    prim_add_origins(p, rows, choice->origins);
    return rows;
}

Prim *narrow_to_gathers(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_GATHER || 2 * shape_count(&prim->shape) > shape_count(&prim->in[0]->shape) ||
        !has_layer(r, prim->in[0], 0))
        return prim;
    const Choice choice = {row_indices(r->p, prim), (int)prim->shape.rank - 2, &prim->origins};
    return choice.indices ? chosen_rows(r, &choice, prim->in[0], 0) : prim;
}
