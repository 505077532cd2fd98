/* What the families that use tensor cores share. */
#pragma once

#include "cuda/emit/draft.h"

/* Whether the GPU has Hopper's instructions, and the route allows them. */
bool may_use_wgmma(const Problem *problem);
/* The same for clusters and bulk copies, which later GPUs have too. */
bool may_use_clusters(const Problem *problem);
/* Why tensor cores cannot multiply the kernel's operands, given their type and the route; null if they can. */
const char *type_refusal(const Problem *problem);
/* Whether FP8 sums must be added up outside the tensor cores. */
bool promotes_sums(const Problem *problem);

/* Whether mma_of_width in wgmma.cuh has it, for every type. */
bool has_mma_width(int width);
/* The instruction for a type, as the macros of wgmma.cuh. */
void define_mma(Draft *draft, DType type, int width);
const char *mma_kind(DType type);
/* A right operand that is read across has its depth along its rows, which only 16 bits allow. */
typedef enum MmaOperands { BOTH_IN_MEMORY, LEFT_IN_REGISTERS, LEFT_IN_REGISTERS_RIGHT_ACROSS } MmaOperands;
/* A function for one wgmma of floats, of any width. It is generated, since PTX wants every accumulator named. */
void emit_mma(Draft *draft, const char *name, DType type, int width, MmaOperands operands);
/* Of each thread, where that many warpgroups multiply. */
int registers_among(int groups);
