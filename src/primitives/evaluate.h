/* The plain evaluator: one primitive at a time, each result rounded to its type. It folds constants, and it is what
 * the back ends are tested against. Like the builders, it raises when memory runs out. */
#pragma once

#include "primitives/program.h"

/* Fills `outputs` with one tensor for each of the program's. They may share memory with inputs and constants. */
void program_evaluate(Arena *arena, const Program *program, const Tensor *inputs, Tensor *outputs);

/* The value of a constant primitive, in `arena` unless it is there already. Intermediate values are freed. */
Tensor constant_evaluate(Arena *arena, const Prim *constant);

/* The same, kept with the program. For small constants, such as shapes. */
const Tensor *prim_value(Program *program, Prim *constant);

/* Whether a primitive is a constant with one value throughout. It looks under broadcasts, and answers false rather
 * than compute anything as large as a weight matrix. */
bool prim_is_uniform(Program *program, Prim *prim, Scalar *value);
