/* Things that a device's plans share, such as packed weights. Each lives for as long as any arena holds it. */
#pragma once

#include "plan/plan.h"

typedef struct Shared {
    Arena *arena; /* for whatever `contents` needs */
    void *contents;
    int holders;
    uint64_t key;
    struct Shared **chain, *next;
} Shared;

enum { SHARING_CHAINS = 1024 };

/* It keeps no trace of what has gone, so ever new shapes do not make it grow. */
typedef struct Sharing {
    Arena *arena; /* its own, which must outlive every holder */
    Shared *chains[SHARING_CHAINS];
} Sharing;

/* Its contents are null until a holder has filled them in. */
Shared *share(Arena *holder, Sharing *sharing, uint64_t key);

/* Stands for the elements of a constant operand. */
uint64_t operand_key(const Plan *plan, const Operand *operand);
bool operand_is_constant(const Plan *plan, const Operand *operand);
