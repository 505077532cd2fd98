/* Which nodes stay in FP32 when a model goes to 16 bits, and why. docs/autocast.md has the rules. */
#pragma once

#include "precision/floats/magnitudes.h"

/* The user's controls, which are ModelOpt's. */
typedef struct Controls {
    Names excluded_nodes, included_nodes; /* regular expressions, anchored at the start */
    Names excluded_types, included_types;
    double data_max, init_max; /* zero for the type's own */
    int most_depth;            /* zero for no limit */
} Controls;

/* The user's pins, by the names of nodes. */
typedef struct Pins {
    Table excluded, included;
} Pins;

extern const char PINNED[], COORDINATES[];

/* Call it on the model as the user knows it. A pin that matches nothing fails with KILN_BAD_USAGE. */
Status find_pins(Arena *arena, const Model *model, const Controls *controls, Pins *pins, Error *err);

typedef struct Evidence {
    const Controls *controls;
    const Pins *pins;
    const Magnitude *magnitudes; /* null if there are none */
    bool is_invented;            /* so they show what is too large, and nothing else */
} Evidence;

/* From the names of nodes to reasons, for convert_floats. */
Table find_wide_nodes(Arena *arena, const Model *model, DType type, const Evidence *evidence);
/* Records in the model the reasons that its graph alone would not give again, so that later conversions keep them. */
void mark_wide_node(Model *model, Node *node, const char *reason);
