/* Things that a device's plans share, such as packed weights. Each lives for as long as any arena holds it. */
#pragma once

#include "plan/plan.h"

typedef struct Shared {
    Arena *arena; /* for whatever `contents` needs */
    void *contents;
    int holders;
} Shared;

typedef struct Sharing {
    Arena *arena;
    Table by_key;
} Sharing;

/* Its contents are null until a holder has filled them in. */
Shared *share(Arena *holder, Sharing *sharing, uint64_t key);

/* Stands for the elements of a constant operand. */
uint64_t operand_key(const Plan *plan, const Operand *operand);
bool operand_is_constant(const Plan *plan, const Operand *operand);
