/* Which nodes of a graph kiln takes, and how they group into parts that each become one engine. */
#pragma once

#include "servers/onnxruntime/settings.h"

enum { NO_NODE = -1 };

typedef struct Placement {
    Values reads;
    int *producers; /* for each of those, a node's index or NO_NODE */
    bool is_taken;
    /* The part of a node that is taken. For any other, the first part that may read from it. */
    int part;
} Placement;

typedef struct Partition {
    const OrtGraph *graph;
    Nodes nodes;           /* in an order in which they can run */
    Placement *placements; /* for each of them */
    Nodes *parts;
    size_t part_count, taken_count;
} Partition;

/* Asks kiln about models that it writes at `probe_path`, and logs why a node is left to ONNX Runtime. */
OrtStatus *partition_graph(Scratch *scratch, const OrtGraph *graph, const Settings *settings, const char *probe_path,
                           const OrtLogger *logger, Partition *partition);
