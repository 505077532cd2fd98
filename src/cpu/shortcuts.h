/* Chains of steps that 8-bit models are full of, each done in one loop with the same results. Step by step they are
 * slow, since integers are held in 64 bits. */
#pragma once

#include "plan/plan.h"

typedef enum ShortcutKind {
    NO_SHORTCUT,
    SHORTCUT_SCALED_SUMS,    /* (sums, scale[, correction]): FP32, from INT32 that was loaded as it is */
    SHORTCUT_CODES_AS_FLOAT, /* (x[, divisor][, zero point]): quantized, and cast back to FP32 */
    SHORTCUT_STORED_CODES,   /* the same, for a store: bytes */
} ShortcutKind;

/* What the last step of a chain does in place of its own work. */
typedef struct Shortcut {
    ShortcutKind kind;
    bool subtracts; /* the correction */
    bool divides, has_zero_point;
    float lowest, highest; /* of the codes */
    uint8_t flipped_bits;  /* of those that are stored */
} Shortcut;

/* Gives a copy of a kernel without parts, in which those last steps read the chains' operands, and fills in one
 * shortcut for each step. Steps that are no longer needed stay in the list, as numbers. */
const Kernel *take_shortcuts(Arena *arena, const Kernel *kernel, Shortcut *shortcuts);
void shortcut_apply(const Shortcut *shortcut, void *out, const void *const *in, int64_t count);
