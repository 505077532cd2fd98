/* Where a layer's channels are split and the parts quantized apart, as in YOLO's C2f block, one quantizer with a factor
 * for each channel does for all, and so fits the layer's epilogue. So does one for parts that are joined again. */
#include "passes/passes.h"

enum { MOST_PARTS = 8 };

/* INT8 codes of some neighbouring channels of `whole`, times a constant. */
typedef struct Part {
    const Prim *whole, *factor; /* the factor is null if `whole` has the codes already */
    int64_t start, count;
} Part;

static bool match_channels(const Prim *view, Part *part)
{
    const int last = (int)view->shape.rank - 1;
    if (view->kind != PRIM_VIEW || view->is_constant || last < 0 || view->in[0]->shape.rank != view->shape.rank)
        return false;
    *part = (Part){view->in[0], NULL, view->attr.view.offset, view->shape.dims[last]};
    Shape shape = view->shape;
    shape.dims[last] = part->whole->shape.dims[last];
    Access slice = access_dense(&shape);
    slice.offset = part->start;
    return shape_equal(&shape, &part->whole->shape) && access_equal(&slice, &view->attr.view) &&
           part->start + part->count <= shape.dims[last];
}

/* As fold-factors spells it. */
static bool match_quantizer(const Prim *codes, Part *part)
{
    if (!is_quantizer(codes) || codes->type != KILN_I8 || !is_map(codes->in[0], SCALAR_ROUND))
        return false;
    const Prim *product = codes->in[0]->in[0];
    if (!is_map(product, SCALAR_MUL) || product->type != KILN_F32 || !product->in[1]->is_constant ||
        !is_exact_cast(product->in[0]) || !match_channels(product->in[0]->in[0], part))
        return false;
    part->factor = product->in[1];
    return true;
}

static Prim *quantized(Program *p, Prim *whole, Prim *const *factors, int count)
{
    Prim *product = prim_binary(p, SCALAR_MUL, prim_cast(p, whole, KILN_F32), prim_concat(p, factors, count, 0));
    return prim_cast_by(p, SCALAR_CAST_SATURATE, prim_unary(p, SCALAR_ROUND, product), KILN_I8);
}

/* The quantizer that is all that becomes of a slice in the old program. */
static bool follow_slice(const Rewriter *r, const Prim *slice, Part *part)
{
    enum { STEPS = 4 };
    const Prim *at = slice;
    for (int i = 0; at && i < STEPS; i++)
        at = sole_reader(r, at);
    return at && match_quantizer(at, part) && at->in[0]->in[0]->in[0]->in[0] == slice;
}

static Prim *slice_of_all_codes(Rewriter *r, Prim *prim, const Part *own)
{
    const Prims slices = original_readers(r, own->whole);
    Prim *factors[MOST_PARTS] = {0};
    Part part;
    int64_t end = 0;
    if (slices.count > MOST_PARTS)
        return prim;
    for (int place = 0; place < slices.count; place++) {
        int i = 0;
        while (i < slices.count && !(follow_slice(r, slices.items[i], &part) && part.start == end))
            i++;
        factors[place] = i < slices.count ? column_constant(r->p, rewritten(r, part.factor)) : NULL;
        if (!factors[place])
            return prim;
        end += part.count;
    }
    if (end < from_last(&own->whole->shape, 0))
        return prim;
    Prim *codes = quantized(r->p, rewritten(r, own->whole), factors, slices.count);
    return prim_slice(r->p, codes, (int)codes->shape.rank - 1, own->start, own->count, 1);
}

/* The pieces from `first` on that are all of one tensor of codes, as they are or quantized again: returns how many,
 * and one piece for them all. */
static int join_pieces(Program *p, const Prim *concat, int first, Prim **joined)
{
    Prim *factors[MOST_PARTS];
    const Prim *whole = NULL;
    int64_t end = 0;
    bool scales = false;
    for (int count = 1; count <= min_i64(MOST_PARTS, concat->in_count - first); count++) {
        const Prim *piece = concat->in[first + count - 1];
        Part part;
        if ((!match_quantizer(piece, &part) && !match_channels(piece, &part)) || part.start != end ||
            part.whole->type != KILN_I8 || (whole && part.whole != whole))
            return 0;
        whole = part.whole;
        scales |= part.factor != NULL;
        factors[count - 1] =
            part.factor ? column_constant(p, (Prim *)part.factor) : prim_fill(p, KILN_F32, &SHAPE(part.count), 1);
        end += part.count;
        if (!factors[count - 1])
            return 0;
        if (end == from_last(&whole->shape, 0)) {
            *joined = scales ? quantized(p, (Prim *)whole, factors, count) : (Prim *)whole;
            return count;
        }
    }
    return 0;
}

Prim *join_quantizers(Rewriter *r, Prim *prim)
{
    Part part;
    if (match_quantizer(r->original, &part) && dtype_is_float(part.whole->type))
        return slice_of_all_codes(r, prim, &part);
    if (prim->kind != PRIM_CONCAT || prim->type != KILN_I8 || prim->attr.axis != prim->shape.rank - 1)
        return prim;
    Prims pieces = {0};
    for (int i = 0; i < prim->in_count;) {
        Prim *piece = prim->in[i];
        i += (int)max_i64(1, join_pieces(r->p, prim, i, &piece));
        PUSH(r->p->arena, pieces, piece);
    }
    return pieces.count < prim->in_count ? prim_concat(r->p, pieces.items, pieces.count, prim->attr.axis) : prim;
}
