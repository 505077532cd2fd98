/* What the families that loop over a sequence share. The blocks of a cluster divide the units of one direction, for a
 * few rows of the batch. */
#pragma once

#include "cuda/emit/draft.h"

RecurrenceSizes kernel_recurrence_sizes(const Kernel *kernel);
/* The most blocks that a cluster may have: 1 where there are no clusters. */
int largest_cluster(const Hardware *hardware);

typedef struct Crew {
    int blocks, threads, shared_bytes; /* of one cluster; the last two for each of its blocks */
    int rows;
} Crew;

/* `clocks` are those of one step, without its exchanges. */
double recurrence_microseconds(const Problem *problem, Crew crew, double clocks);
/* The launch, and all that cells.cuh needs. */
void write_recurrence(Draft *draft, Crew crew);
