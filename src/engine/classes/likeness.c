#include "engine/classes/likeness.h"

#include <string.h>

static bool set_image(Images *images, const Prim *prim, Prim *image)
{
    if (!images->of[prim->id])
        images->of[prim->id] = image;
    return images->of[prim->id] == image;
}

static bool are_alike(const Prim *a, const Prim *b)
{
    return a->kind == b->kind && a->type == b->type && a->shape.rank == b->shape.rank && a->in_count == b->in_count &&
           (a->kind != PRIM_MAP || a->attr.op == b->attr.op);
}

bool find_images(Arena *arena, const Program *pattern, const Prims *pattern_roots, const Prims *roots, Images *images)
{
    *images = (Images){NEW_ARRAY(arena, Prim *, pattern->prims.count), pattern->prims.count};
    if (roots->count != pattern_roots->count)
        return false;
    for (int i = 0; i < roots->count; i++)
        if (!set_image(images, pattern_roots->items[i], roots->items[i]))
            return false;
    for (int id = images->count - 1; id >= 0; id--) {
        const Prim *prim = pattern->prims.items[id], *image = images->of[id];
        if (!image)
            continue;
        if (!are_alike(prim, image))
            return false;
        for (int i = 0; i < prim->in_count; i++)
            if (!set_image(images, prim->in[i], image->in[i]))
                return false;
    }
    return true;
}

void note_varying(const Program *pattern, const Images *images, bool *varies)
{
    for (int id = 0; id < images->count; id++) {
        const Prim *prim = pattern->prims.items[id], *image = images->of[id];
        varies[id] |= image && prim->is_constant && image->fingerprint != prim->fingerprint;
    }
}

/* How many words at the start of its attributes are numbers. */
static int64_t attribute_words(const Prim *prim)
{
    switch (prim->kind) {
    case PRIM_CONSTANT:
    case PRIM_IOTA:
    case PRIM_MAP:
        return 0;
    case PRIM_VIEW:
    case PRIM_GATHER:
        return 1 + prim->shape.rank;
    case PRIM_INPUT:
    case PRIM_CUSTOM:
        return 1;
    default:
        return sizeof prim->attr / sizeof(int64_t);
    }
}

Numbers list_numbers(Arena *arena, const Images *images, const bool *varies)
{
    int64_t count = 0;
    for (int id = 0; id < images->count; id++)
        if (images->of[id])
            count += images->of[id]->shape.rank + attribute_words(images->of[id]) + 2;
    int64_t *const numbers = NEW_ARRAY(arena, int64_t, count), *next = numbers;
    for (int id = 0; id < images->count; id++) {
        const Prim *image = images->of[id];
        if (!image)
            continue;
        const bool is_fixed = image->kind == PRIM_CONSTANT && varies && !varies[id];
        *next++ = is_fixed ? (int64_t)image->fingerprint : 0;
        *next++ = shape_count(&image->shape); /* which a buffer may have */
        next = mempcpy(next, image->shape.dims, image->shape.rank * sizeof *next);
        next = mempcpy(next, &image->attr, attribute_words(image) * sizeof *next);
    }
    return (Numbers){numbers, (int)count};
}

static Prims ports_of(Arena *arena, const Program *program)
{
    Prims ports = {0};
    for (int i = 0; i < program->inputs.count; i++)
        PUSH(arena, ports, program->inputs.items[i]);
    for (int i = 0; i < program->outputs.count; i++)
        PUSH(arena, ports, program->outputs.items[i]);
    return ports;
}

bool find_port_images(Arena *arena, const Program *pattern, const Program *program, Images *images)
{
    const Prims pattern_ports = ports_of(arena, pattern), ports = ports_of(arena, program);
    return find_images(arena, pattern, &pattern_ports, &ports, images);
}
