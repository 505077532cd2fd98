/* One instance of a model: a context, and the memory in which requests are joined into a batch. */
#pragma once

#include "servers/triton/common.h"

typedef struct Instance Instance;

/* With `is_batched`, the first axis of every tensor counts rows. The caller destroys it, even after a failure. */
Failure *instance_create(ServerInstance *server, kiln_engine *engine, bool is_batched, Instance **created);
void instance_destroy(Instance *instance);

/* Answers and releases every request, unless it fails, which leaves them all to Triton. */
Failure *instance_execute(Instance *instance, Request **requests, uint32_t count);
