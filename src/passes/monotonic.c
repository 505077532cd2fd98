#include "passes/monotonic.h"

bool never_falls(Program *p, const Prim *map)
{
    if (map->kind != PRIM_MAP || !dtype_is_float(map->in[0]->type))
        return false;
    if (map->in_count != 2)
        return is_quantizer(map) || is_loose_cast(map) || is_map(map, SCALAR_ROUND);
    Prim *constant = column_constant(p, map->in[1]);
    if (is_map(map, SCALAR_MUL) || is_map(map, SCALAR_DIV))
        return constant && is_positive(p, constant);
    return constant && (is_map(map, SCALAR_ADD) || is_map(map, SCALAR_MAX) || is_map(map, SCALAR_MIN));
}

Prim *applied_to_image(Program *p, Prim *last, const Prim *source, Prim *image)
{
    if (last == source)
        return image;
    Prim *in[2] = {applied_to_image(p, last->in[0], source, image)};
    if (last->in_count == 2)
        in[1] = prim_broadcast(p, vector_along(p, last->in[1], (int)last->shape.rank - 1), &image->shape);
    return prim_rebuild(p, last, in);
}
