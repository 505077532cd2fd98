/* Operands as dense FP32, which is what the quick kernels read. */
#pragma once

#include "cpu/task.h"

/* Where it lies if it is so already, or else converted into `room`, which has operand_room bytes. */
const float *operand_floats(const Run *run, const Operand *operand, float *room);
const float *as_floats(const char *buffer, const Operand *operand, float *room);
size_t operand_room(const Operand *operand);
