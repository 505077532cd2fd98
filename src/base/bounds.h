/* How much a file may ask for. Each is far above what real models need, and has an option (docs/robustness.md). */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct Bounds {
    int nesting;            /* of graphs */
    int rank;               /* of any one tensor; at most MAX_MODEL_RANK */
    int nodes;              /* with functions inlined */
    int turns;              /* of any one loop */
    int64_t tensor_bytes;   /* of any one tensor, stored or not */
    int64_t unpacked_bytes; /* of an .npz file, a photo or a sparse tensor */
    bool trusts_paths;      /* external data may lie anywhere */
} Bounds;

#define DEFAULT_BOUNDS ((Bounds){64, 10, 1000000, 1000000, INT64_C(256) << 30, INT64_C(16) << 30})
