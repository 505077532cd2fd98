/* What the builders share. Each fills in a draft on its stack, which then becomes a primitive of the program. */
#pragma once

#include "primitives/program.h"

/* It borrows `in`. Every other byte is zero, because attributes are hashed whole. */
Prim prim_draft(PrimKind kind, Prim *const *in, int count);
void prim_set_shape(Prim *draft, const Shape *shape);
/* The draft must have its shape. */
void prim_set_access(Prim *draft, const Access *access);

/* Gives a draft its type and shape, or raises. */
void prim_infer_draft(Prim *draft);
/* Takes a draft that has been inferred. A result with elements that is made from none is zero. */
Prim *prim_finish_draft(Program *p, Prim *draft);
/* Both of those steps. */
Prim *prim_from_draft(Program *p, Prim *draft);

/* An input or a constant like `model`, of which `draft` has the kind, type, shape and attributes. */
Prim *prim_rebuild_leaf(Program *p, const Prim *model, Prim *draft);
/* A constant of rank 0, from a value of another type. */
Prim *prim_converted_number(Program *p, DType type, const void *value, DType value_type);

bool prim_is_empty(const Prim *prim);
/* The axes along which a primitive is known to repeat itself. */
uint32_t prim_broadcast_axes(const Prim *prim);
