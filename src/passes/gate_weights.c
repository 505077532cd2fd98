/* Squeeze-and-excite scales each image's channels before a layer. Where the layer has fewer filters than the image has
 * pixels, each image gets scaled weights instead, which saves a pass over it. */
#include "passes/passes.h"

enum { FEWEST_PIXELS = 128 };

/* A sigmoid, or a clipped line in its place. Any other factor might take the weights out of their type's range. */
static bool is_gate(const Prim *x)
{
    while (x->kind == PRIM_VIEW || is_loose_cast(x) ||
           ((is_map(x, SCALAR_MUL) || is_map(x, SCALAR_DIV)) && x->in[1]->is_constant))
        x = x->in[0];
    const bool clips = (is_map(x, SCALAR_MIN) && is_map(x->in[0], SCALAR_MAX)) ||
                       (is_map(x, SCALAR_MAX) && is_map(x->in[0], SCALAR_MIN));
    return is_map(x, SCALAR_SIGMOID) || (clips && x->in[1]->is_constant && x->in[0]->in[1]->is_constant);
}

static bool is_same_for_all_pixels(const Prim *x)
{
    bool is = x->kind == PRIM_VIEW && !x->is_constant;
    for (int axis = 1; axis < x->shape.rank - 1; axis++)
        is = is && !x->attr.view.strides[axis];
    return is;
}

Prim *gate_weights(Rewriter *r, Prim *prim)
{
    if (!is_float_layer(prim) || r->rounds_every_step)
        return prim;
    Program *p = r->p;
    const Prim *scaled = prim->in[0];
    const Shape *shape = &scaled->shape;
    const int last = (int)shape->rank - 1;
    const int64_t pixels = shape_span(shape, 1, last), filters = prim->shape.dims[last];
    if (!is_map(scaled, SCALAR_MUL) || use_count(r, scaled) > 1 || pixels < FEWEST_PIXELS || 2 * pixels < 3 * filters)
        return prim;
    const int which = is_same_for_all_pixels(scaled->in[0]) ? 0 : 1;
    if (!is_same_for_all_pixels(scaled->in[which]) || !is_gate(scaled->in[which]))
        return prim;
    const Access each_image = {0, {pixels * shape->dims[last], 0, 1}};
    Prim *gates = prim_view(p, scaled->in[which], &SHAPE(shape->dims[0], 1, shape->dims[last]), &each_image);
    Prim *weights = prim_binary(p, SCALAR_MUL, prim_move_axis(p, prim->in[1], 0, 1), gates);
    return prim_matmul(p, scaled->in[1 - which], prim_move_axis(p, weights, 1, 2), prim->type);
}
