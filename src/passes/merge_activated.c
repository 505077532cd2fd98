/* The part of merge-products for layers that share their input and are followed by the same maps, with constants of
 * their own: the two halves of a CSP block with their activations and quantizers, or Q, K and V after a folded norm. */
#include "passes/passes.h"
#include "passes/quantized_weights.h"

enum { MOST_MERGED = 4, MOST_MAPS = 24 };

/* ---- Branches. All these primitives are of the old program. ---- */

/* A product, and the maps of it up to the first that something else reads. */
typedef struct Branch {
    const Prim *product, *end;
    const Prim *concat; /* that has `end` as its first or last channels, if any does */
} Branch;

static bool is_among(const Prim *prim, const Prim *const *prims, int count)
{
    for (int i = 0; i < count; i++)
        if (prims[i] == prim)
            return true;
    return false;
}

/* Null unless the maps of a product all lead to one end, and read nothing else but constants and values of rows. */
static const Prim *end_of_maps(const Rewriter *r, const Prim *product)
{
    const Prim *members[MOST_MAPS] = {product}, *end = NULL;
    int count = 1;
    for (int at = 0; at < count; at++) {
        const Prims readers = original_readers(r, members[at]);
        if (!is_read_by_maps_alone(r, members[at])) {
            if (end)
                return NULL;
            end = members[at];
            continue;
        }
        for (int i = 0; i < readers.count; i++) {
            if (count == MOST_MAPS)
                return NULL;
            if (!is_among(readers.items[i], members, count))
                members[count++] = readers.items[i];
        }
    }
    for (int at = 1; at < count; at++)
        for (Prim *const *in = members[at]->in; in < members[at]->in + members[at]->in_count; in++)
            if (*in == end || !((*in)->is_constant || is_same_along_rows(*in) || is_among(*in, members, count)))
                return NULL;
    return end;
}

/* False if its part of the merged result would have to be copied. */
static bool follow_branch(const Rewriter *r, const Prim *product, Branch *branch)
{
    *branch = (Branch){product, end_of_maps(r, product)};
    if (!branch->end || branch->end == product)
        return false;
    const Prims readers = original_readers(r, branch->end);
    for (int i = 0; i < readers.count; i++) {
        const Prim *reader = readers.items[i];
        if (!reader || (reader->kind == PRIM_CONCAT && branch->concat))
            return false;
        branch->concat = reader->kind == PRIM_CONCAT ? reader : branch->concat;
    }
    const Prim *concat = branch->concat;
    return !concat || (concat->attr.axis == concat->shape.rank - 1 && !is_read_by_maps_alone(r, concat) &&
                       (concat->in[0] == branch->end) != (concat->in[concat->in_count - 1] == branch->end));
}

static bool are_alike(Rewriter *r, const Prim *a, const Prim *b)
{
    if (a->type != b->type || a->is_constant != b->is_constant)
        return false;
    if (a->is_constant)
        return column_constant(r->p, rewritten(r, a)) && column_constant(r->p, rewritten(r, b));
    if (a->kind != b->kind)
        return false;
    if (a->kind == PRIM_VIEW)
        return a->in[0] == b->in[0] && access_equal(&a->attr.view, &b->attr.view);
    if (a->kind == PRIM_MATMUL)
        return !r->packs_weights || are_encoded_alike(r->p, rewritten(r, a->in[1]), rewritten(r, b->in[1]));
    bool are = a->attr.op == b->attr.op;
    for (int i = 0; are && i < a->in_count; i++)
        are = are_alike(r, a->in[i], b->in[i]);
    return are;
}

/* ---- Siblings ---- */

typedef struct Siblings {
    Branch items[MOST_MERGED];
    int count;
    const Prim *concat;
} Siblings;

/* A concatenation can grow to hold the merged result, if the branch that it has is at that result's near end. */
static void add_sibling(Siblings *siblings, Branch branch)
{
    const bool goes_first = branch.concat ? branch.concat->in[0] != branch.end
                                          : siblings->concat && siblings->items[siblings->count - 1].concat &&
                                                siblings->concat->in[0] == siblings->items[siblings->count - 1].end;
    for (int i = siblings->count; goes_first && i > 0; i--)
        siblings->items[i] = siblings->items[i - 1];
    siblings->items[goes_first ? 0 : siblings->count] = branch;
    siblings->count++;
    siblings->concat = branch.concat ? branch.concat : siblings->concat;
}

/* Every member finds the same ones, in the same order. Each must start on 16 bytes, or its readers would copy it. */
static Siblings find_siblings(Rewriter *r, const Prim *end)
{
    const Prim *product = end;
    for (int i = 0; i < MOST_MAPS && product->kind == PRIM_MAP; i++)
        product =
            product->in[product->in_count > 1 && (product->in[0]->is_constant || product->in[0]->kind == PRIM_VIEW)];
    Siblings siblings = {0};
    Branch own, other;
    if (!multiplies_by_weights(product) || original_readers(r, product->in[0]).count < 2 ||
        !follow_branch(r, product, &own) || own.end != end)
        return siblings;
    const Prims readers = original_readers(r, product->in[0]);
    for (int i = readers.count - 1; i >= 0 && siblings.count < MOST_MERGED; i--) {
        const Prim *layer = readers.items[i];
        if (layer && multiplies_by_weights(layer) && layer->in[0] == product->in[0] &&
            follow_branch(r, layer, &other) && from_last(&layer->shape, 0) * dtype_size(other.end->type) % 16 == 0 &&
            !(other.concat && siblings.concat) && are_alike(r, end, other.end))
            add_sibling(&siblings, other);
    }
    return siblings;
}

/* Where a branch's columns start in the merged result; or -1 if it is not merged. */
static int64_t start_of(const Siblings *siblings, const Prim *end)
{
    int64_t start = 0;
    for (int i = 0; i < siblings->count; start += from_last(&siblings->items[i++].end->shape, 0))
        if (siblings->items[i].end == end && siblings->count > 1)
            return start;
    return -1;
}

/* ---- The new form ---- */

/* Of primitives that are alike. */
static Prim *side_by_side(Rewriter *r, const Prim *const *prims, int count, const Shape *shape)
{
    Program *p = r->p;
    const Prim *first = prims[0];
    Prim *pieces[MOST_MERGED] = {0};
    if (first->is_constant) {
        bool is_one_number = true;
        double number;
        for (int i = 0; i < count; i++) {
            pieces[i] = vector_along(p, rewritten(r, prims[i]), (int)shape->rank - 1);
            is_one_number &= is_number(p, pieces[i], &number) &&
                             prim_slice(p, pieces[i], 0, 0, 1, 1) == prim_slice(p, pieces[0], 0, 0, 1, 1);
        }
        return prim_broadcast(
            p, is_one_number ? prim_slice(p, pieces[0], 0, 0, 1, 1) : prim_concat(p, pieces, count, 0), shape);
    }
    if (first->kind == PRIM_VIEW)
        return prim_view(p, rewritten(r, first->in[0]), shape, &first->attr.view);
    if (first->kind == PRIM_MATMUL) {
        for (int i = 0; i < count; i++)
            pieces[i] = prim_move_axis(p, rewritten(r, prims[i]->in[1]), 1, 0);
        Prim *weights = prim_move_axis(p, prim_concat(p, pieces, count, 0), 0, 1);
        return prim_matmul(p, rewritten(r, first->in[0]), weights, first->type);
    }
    Prim *in[3];
    for (int operand = 0; operand < first->in_count; operand++) {
        const Prim *operands[MOST_MERGED] = {first->in[operand]};
        for (int i = 1; i < count; i++)
            operands[i] = prims[i]->in[operand];
        in[operand] = side_by_side(r, operands, count, shape);
    }
    return prim_rebuild(p, first, in);
}

static Prim *merged(Rewriter *r, const Siblings *siblings)
{
    const Prim *ends[MOST_MERGED] = {siblings->items[0].end};
    Shape shape = ends[0]->shape;
    for (int i = 1; i < siblings->count; i++) {
        ends[i] = siblings->items[i].end;
        shape.dims[shape.rank - 1] += from_last(&ends[i]->shape, 0);
    }
    return side_by_side(r, ends, siblings->count, &shape);
}

/* The concatenation takes all of the merged result, and its readers get the part that they had. */
static Prim *grown(Rewriter *r, Prim *concat)
{
    const Prim *original = r->original;
    const int last = (int)concat->shape.rank - 1;
    for (int side = 0; side < 2 && concat->in_count == original->in_count; side++) {
        const int at = side ? original->in_count - 1 : 0;
        const Siblings siblings = find_siblings(r, original->in[at]);
        if (siblings.concat != original || start_of(&siblings, original->in[at]) < 0)
            continue;
        Prim **pieces = arena_copy(r->p->arena, concat->in, concat->in_count * sizeof(Prim *));
        pieces[at] = merged(r, &siblings);
        Prim *wider = prim_concat(r->p, pieces, concat->in_count, last);
        const int64_t width = concat->shape.dims[last];
        return prim_slice(r->p, wider, last, side ? 0 : wider->shape.dims[last] - width, width, 1);
    }
    return concat;
}

Prim *merge_activated(Rewriter *r, Prim *prim)
{
    if (prim->kind == PRIM_CONCAT)
        return grown(r, prim);
    if (prim->kind != PRIM_MAP || is_read_by_maps_alone(r, r->original))
        return prim;
    const Siblings siblings = find_siblings(r, r->original);
    const int64_t start = start_of(&siblings, r->original);
    const int last = (int)prim->shape.rank - 1;
    return start < 0 ? prim : prim_slice(r->p, merged(r, &siblings), last, start, prim->shape.dims[last], 1);
}
