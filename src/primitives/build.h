/* Builders of primitives. Each checks its operands and raises KILN_BAD_MODEL, with the shapes or types at fault, if
 * they do not fit (see error.h). Axes count from zero and are never negative.
 *
 * Builders keep a program in a normal form, so they may return an existing or a different kind of primitive:
 *   - equal computations are one primitive;
 *   - a view of a view is one view wherever access_compose allows, and a view that changes nothing is its operand;
 *   - a map is computed without the axes along which all its operands are broadcast, and broadcast afterwards;
 *   - a constant of a few elements is computed at once; larger ones stay as primitives until someone needs them;
 *   - an empty result is a constant, and no other primitive has an empty operand. */
#pragma once

#include "primitives/program.h"

/* ---- Leaves ---- */

/* The next input. */
Prim *prim_input(Program *p, DType type, const Shape *shape);
/* Zeros to fill in for prim_constant, refused before that work if they are too many. */
Tensor program_table(Program *p, DType type, const Shape *shape);
/* Copies the tensor, and knows it by its contents. */
Prim *prim_constant(Program *p, const Tensor *tensor);
/* Borrows the tensor, which is never read just to build a program. `identity` stands for its contents. */
Prim *prim_weight(Program *p, const Tensor *tensor, uint64_t identity);
/* Of rank 0. */
Prim *prim_number(Program *p, DType type, double value);
Prim *prim_integer(Program *p, DType type, int64_t value);
/* One number, broadcast. */
Prim *prim_fill(Program *p, DType type, const Shape *shape, double value);
/* INT64: each element's index along `axis`. */
Prim *prim_iota(Program *p, const Shape *shape, int axis);

/* ---- Views ---- */

Prim *prim_view(Program *p, Prim *x, const Shape *shape, const Access *access);
Prim *prim_reshape(Program *p, Prim *x, const Shape *shape);
/* The result's axis i is x's axis order[i]. */
Prim *prim_transpose(Program *p, Prim *x, const int *order);
Prim *prim_move_axis(Program *p, Prim *x, int from, int to);
/* `count` elements of an axis, from `start`, `step` apart. The step may be negative. */
Prim *prim_slice(Program *p, Prim *x, int axis, int64_t start, int64_t count, int64_t step);
/* As NumPy does: axes line up from the last. */
Prim *prim_broadcast(Program *p, Prim *x, const Shape *shape);
Shape broadcast_shapes(const Shape *a, const Shape *b);

/* ---- Maps. Operands are broadcast against each other. ---- */

Prim *prim_unary(Program *p, ScalarOp op, Prim *x);
Prim *prim_binary(Program *p, ScalarOp op, Prim *a, Prim *b);
/* `x op number`, with the number in x's type. */
Prim *prim_with_number(Program *p, ScalarOp op, Prim *x, double number);
Prim *prim_select(Program *p, Prim *condition, Prim *if_true, Prim *if_false);
/* SCALAR_CHECK_INDEX, on INT64 indices. */
Prim *prim_check_index(Program *p, Prim *indices, int64_t extent, uint32_t site);
/* These return x if it has the type already. */
Prim *prim_cast(Program *p, Prim *x, DType type);
Prim *prim_cast_by(Program *p, ScalarOp op, Prim *x, DType type);

/* ---- The rest, as program.h describes them ---- */

Prim *prim_reduce(Program *p, ScalarOp op, Prim *x, uint32_t axes);
Prim *prim_scan(Program *p, ScalarOp op, Prim *x);
/* `offsets` is broadcast to `shape`. */
Prim *prim_gather(Program *p, Prim *data, Prim *offsets, const Shape *shape, const Access *access);
/* The coordinates are broadcast to `shape`. */
Prim *prim_sample(Program *p, Prim *data, Prim *y, Prim *x, const Shape *shape, const Access *access, Plane plane);
/* Sums and products of floats narrower than FP32 are taken in FP32, and rounded once. */
Prim *prim_scatter(Program *p, ScalarOp op, Prim *data, Prim *offsets, Prim *updates);
Prim *prim_scatter_in_place(Program *p, Prim *target, Prim *offsets, Prim *updates);
Prim *prim_write(Program *p, Prim *target, Prim *piece, int axis, int64_t start);
Prim *prim_concat(Program *p, Prim *const *pieces, int count, int axis);
/* b's rank says how many batch axes there are. If b is only broadcast along the last of them, they become row axes. */
Prim *prim_matmul(Program *p, Prim *a, Prim *b, DType type);
Prim *prim_conv(Program *p, Prim *x, Prim *w, const Convolution *conv, DType type);
Prim *prim_argsort(Program *p, Prim *x, Sorting sort);
Prim *prim_suppress(Program *p, Prim *boxes, Prim *candidates, float overlap, int64_t limit);
/* `parts` has an entry for each AttentionPart, null for those that are absent, and decides form.parts. */
Prim *prim_attention(Program *p, Prim *q, Prim *k, Prim *v, Prim *const *parts, AttentionForm form);
/* Of the mask, keep and band among `parts`, of which one at least is there. The result suits PART_SURVEY. */
Prim *prim_survey(Program *p, Prim *const *parts, AttentionForm form, const Shape *scores);
/* x with an extent of 1 along each axis on which it is known to repeat itself. */
Prim *prim_without_repeats(Program *p, Prim *x);
/* `in` has RECUR_OPERAND_COUNT operands, null where one is absent. */
Prim *prim_recur(Program *p, const Recurrence *recurrence, Prim *const *in);
Prim *prim_pack(Program *p, Prim *codes, CodeFormat format);
Prim *prim_resident(Program *p, Prim *constant);
Prim *prim_packed_matmul(Program *p, Prim *const *in, const Encoding *encoding, int64_t columns, DType type);
Prim *prim_unpack(Program *p, Prim *codes, Prim *parameters, const Encoding *encoding);
/* Borrows the call. `identity` stands for all that it computes with, beside the operands. */
Prim *prim_custom(Program *p, const CustomCall *call, uint64_t identity, Prim *const *in, int count, DType type,
                  const Shape *shape);

/* A primitive like `model`, which may be another program's, on other operands of the same shapes and types. It goes
 * through the builder of its kind. A constant's tensor is borrowed unless it is tiny, and an input keeps its number.
 * The model's origins are added to the result's, unless the result is one of the operands. */
Prim *prim_rebuild(Program *p, const Prim *model, Prim *const *in);
