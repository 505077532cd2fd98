/* The two primitives that change a program's input where it lies. Only state has them. */
#pragma once

#include "primitives/build.h"

static inline bool is_in_place(const Prim *prim)
{
    return prim->kind == PRIM_WRITE || (prim->kind == PRIM_SCATTER && prim->attr.scatter.is_in_place);
}

/* The input that such a primitive changes. An input gives itself. */
static inline const Prim *written_input(const Prim *prim)
{
    while (is_in_place(prim))
        prim = prim->in[0];
    return prim;
}
