/* Operands as the quick kernels read them: dense, and mostly in FP32. */
#pragma once

#include "cpu/task.h"

/* Where it lies if it is so already, or else converted into `room`, which has operand_room bytes. */
const float *operand_floats(const Run *run, const Operand *operand, float *room);
const float *as_floats(const char *buffer, const Operand *operand, float *room);
size_t operand_room(const Operand *operand);

bool operand_is_in_order(const Operand *operand);
/* Dense, in its own type: where it lies, or else a copy. */
const void *in_order(Arena *arena, const char *buffer, const Operand *operand);
