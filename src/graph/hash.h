/* Hashes that stored caches are known by, so they must stay the same from release to release. */
#pragma once

#include "graph/graph.h"

void hash_tensor(uint64_t *hash, const Tensor *tensor);
/* Of some text, and of the model's graph and weights. */
uint64_t model_hash(Arena *arena, const Model *model, const char *context);
