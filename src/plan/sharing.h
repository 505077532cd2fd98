/* Things that a device's plans share, such as packed weights. Each lives for as long as any arena holds it. Any thread
 * may take or let go of one, and waits for another only if both want the same thing before it is filled in. */
#pragma once

#include "plan/plan.h"

typedef struct Shared {
    Arena *arena; /* for whatever `contents` needs */
    void *_Atomic contents;
    pthread_mutex_t filling;
    struct Sharing *sharing;
    uint64_t key;
    int holders;
    struct Shared *next;
} Shared;

enum { SHARING_CHAINS = 1024 };

/* It must outlive every holder. It keeps no trace of what has gone, so ever new shapes do not make it grow. */
typedef struct Sharing {
    pthread_mutex_t lock; /* around the chains, and the counts of holders */
    Shared *chains[SHARING_CHAINS];
} Sharing;

Shared *share(Arena *holder, Sharing *sharing, uint64_t key);
/* Null if it has contents. Otherwise the caller must set them. Other threads wait until this scratch arena, a child of
 * `holder`, is destroyed. */
Arena *begin_filling(Arena *holder, Shared *shared);

/* Stands for the elements of a constant operand. */
uint64_t operand_key(const Plan *plan, const Operand *operand);
bool operand_is_constant(const Plan *plan, const Operand *operand);
