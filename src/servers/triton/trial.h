/* Runs on made-up inputs while a model loads, to learn what its file does not say. */
#pragma once

#include "servers/triton/common.h"

/* The most rows that the engine's range allows, if every input and output may have them as its first axis. Else 0. */
int64_t most_rows(const kiln_engine *engine);

/* Whether each row of the outputs follows from that row of the inputs alone, so that requests may share a batch. A free
 * first axis need not be a batch: it may be time, or the boxes of one image. Fails with the reason if not. */
Failure *check_rows_are_independent(kiln_engine *engine);

/* The rank of an output whose model does not declare one. */
Failure *find_output_rank(kiln_engine *engine, int index, int *rank);
