/* Quantizes earlier: the pieces of a concatenation, and the image before it is pooled or enlarged. Then the producers
 * write 8 bits, and what follows moves half as much. */
#include "passes/monotonic.h"
#include "passes/passes.h"

enum { LONGEST_CHAIN = 8, MOST_NODES = 96 };

/* Of a map whose other operands are constants. */
static Prim *only_variable(const Prim *map)
{
    Prim *found = NULL;
    for (int i = 0; i < map->in_count; i++) {
        if (found && !map->in[i]->is_constant)
            return NULL;
        found = map->in[i]->is_constant ? found : map->in[i];
    }
    return found;
}

/* ---- Concatenations ---- */

static Prim *applied_to_piece(Program *p, Prim *chain, const Prim *concat, Prim *piece, int64_t start)
{
    if (chain == concat)
        return piece;
    const int axis = concat->attr.axis;
    Prim *in[3];
    for (int i = 0; i < chain->in_count; i++)
        in[i] = chain->in[i]->is_constant ? prim_slice(p, chain->in[i], axis, start, piece->shape.dims[axis], 1)
                                          : applied_to_piece(p, chain->in[i], concat, piece, start);
    return prim_rebuild(p, chain, in);
}

static Prim *quantize_each_piece(Rewriter *r, Prim *chain, const Prim *concat)
{
    Prim **pieces = NEW_ARRAY(r->p->arena, Prim *, concat->in_count);
    int64_t start = 0;
    for (int i = 0; i < concat->in_count; start += concat->in[i++]->shape.dims[concat->attr.axis])
        pieces[i] = quantize_pieces(r, applied_to_piece(r->p, chain, concat, concat->in[i], start));
    return prim_concat(r->p, pieces, concat->in_count, concat->attr.axis);
}

/* ---- Pooling and enlarging ---- */

static bool is_monotonic(Program *p, const Prim *chain, const Prim *source)
{
    while (chain != source && never_falls(p, chain))
        chain = chain->in[0];
    return chain == source;
}

/* Whether each element of `x` is one of its operands', from the same channel. */
static bool only_chooses(const Prim *x)
{
    const int last = (int)x->shape.rank - 1;
    if (x->is_constant || last < 0)
        return false;
    if (x->kind != PRIM_VIEW)
        return x->kind == PRIM_CONCAT ? x->attr.axis < last
                                      : is_map(x, SCALAR_MAX) && !x->in[0]->is_constant && !x->in[1]->is_constant;
    return keeps_last_axis(x, x->shape.dims[last]);
}

/* The primitives between an image and its pooled or enlarged form. */
typedef struct Tree {
    int count;
    Prim *prims[MOST_NODES], *quantized[MOST_NODES];
    int reads[MOST_NODES];
    const Prim *image;
} Tree;

static int place_in(const Tree *tree, const Prim *x)
{
    int at = 0;
    while (at < tree->count && tree->prims[at] != x)
        at++;
    return at;
}

static bool gather_tree(Tree *tree, Prim *x)
{
    const int at = place_in(tree, x);
    if (at == MOST_NODES || x->is_constant)
        return x->is_constant;
    if (tree->reads[at]++)
        return true;
    tree->prims[tree->count++] = x;
    if (!only_chooses(x))
        return !tree->image && (tree->image = x);
    for (int i = 0; i < x->in_count; i++)
        if (!gather_tree(tree, x->in[i]))
            return false;
    return true;
}

/* The image must not be stored twice over, unless it is small beside the result, or is pooled an axis at a time and so
 * is moved several times more. */
static bool pays(const Rewriter *r, const Tree *tree)
{
    bool pools = false, is_private = true, has_two_passes = false;
    for (int i = 0; i < tree->count; i++) {
        const Prim *prim = tree->prims[i];
        pools |= is_map(prim, SCALAR_MAX) && prim != tree->image;
        for (int j = 0; prim->kind == PRIM_CONCAT && j < prim->in_count; j++)
            has_two_passes |= is_map(prim->in[j], SCALAR_MAX) && prim->in[j] != tree->image;
    }
    for (int i = 0; i < tree->count; i++)
        is_private &=
            use_count(r, tree->prims[i]) <= tree->reads[i] || (has_two_passes && tree->prims[i] == tree->image);
    return pools ? is_private : shape_count(&tree->image->shape) < shape_count(&tree->prims[0]->shape);
}

static Prim *quantized_tree(Program *p, Prim *chain, Tree *tree, Prim *x)
{
    if (x->is_constant || x == tree->image)
        return applied_to_image(p, chain, tree->prims[0], x);
    Prim **result = &tree->quantized[place_in(tree, x)];
    if (*result)
        return *result;
    Prim **in = NEW_ARRAY(p->arena, Prim *, x->in_count);
    for (int i = 0; i < x->in_count; i++)
        in[i] = quantized_tree(p, chain, tree, x->in[i]);
    *result = x->kind == PRIM_VIEW     ? prim_view(p, in[0], &x->shape, &x->attr.view)
              : x->kind == PRIM_CONCAT ? prim_concat(p, in, x->in_count, x->attr.axis)
                                       : prim_binary(p, SCALAR_MAX, in[0], in[1]);
    prim_add_origins(p, *result, &x->origins);
    return *result;
}

static bool is_only_an_output(const Rewriter *r, const Prim *original)
{
    const Prims readers = original_readers(r, original);
    return readers.count == 1 &&
           (!readers.items[0] || (readers.items[0]->kind == PRIM_VIEW && is_only_an_output(r, readers.items[0])));
}

/* The widening of an output goes into the pieces too, which saves a pass over the whole. */
static Prim *widened_pieces(Rewriter *r, const Prim *cast, Prim *x)
{
    Prim **in = NEW_ARRAY(r->p->arena, Prim *, x->in_count);
    if (use_count(r, x) > 1 || (x->kind != PRIM_CONCAT && !(is_reshape(x) && x->in[0]->kind == PRIM_CONCAT)))
        return prim_rebuild(r->p, cast, &x);
    for (int i = 0; i < x->in_count; i++)
        in[i] = widened_pieces(r, cast, x->in[i]);
    return x->kind == PRIM_VIEW ? prim_reshape(r->p, in[0], &x->shape)
                                : prim_concat(r->p, in, x->in_count, x->attr.axis);
}

Prim *quantize_pieces(Rewriter *r, Prim *prim)
{
    if (is_exact_cast(prim) && is_only_an_output(r, r->original))
        return widened_pieces(r, prim, prim->in[0]);
    if (!is_quantizer(prim) || prim->is_constant)
        return prim;
    Prim *source = prim->in[0];
    for (int i = 0; i < LONGEST_CHAIN; i++) {
        if (source->kind != PRIM_MAP || use_count(r, source) > 1 || !only_variable(source))
            break;
        source = only_variable(source);
    }
    if (source->kind == PRIM_CONCAT && use_count(r, source) == 1)
        return quantize_each_piece(r, prim, source);
    Tree tree = {0};
    if (prim->type == KILN_I8 && only_chooses(source) && is_monotonic(r->p, prim, source) &&
        gather_tree(&tree, source) && tree.image && pays(r, &tree))
        return quantized_tree(r->p, prim, &tree, source);
    return prim;
}
