/* How each state lies in a context's memory. That follows from its shape alone, so plans need to know nothing more. */
#pragma once

#include "graph/state.h"

typedef struct StateLayout {
    const StatePair *pair;
    const Value *input, *output;
    int input_index;
    /* Plans read and write both registers as the fields below say, and update them in place where they can. Otherwise
     * these are ordinary tensors. */
    bool is_laid_out;
    DType stored_type;  /* narrower than the ports', if the model only casts to it and from it */
    int64_t least_room; /* along the axis that grows; zero if the state is dense */
} StateLayout;

typedef struct StateLayouts {
    StateLayout *items;
    int count;
    const StateLayout **by_register; /* of both ports; null for any other register */
} StateLayouts;

/* Of a prepared model. If it has lost a port of some pair, it has no state. */
StateLayouts state_layouts_create(Arena *arena, Model *model);

/* Null unless the register is a port of some state. */
const StateLayout *state_in_register(const StateLayouts *layouts, int number);

/* The dense tensor whose corner a state of that shape fills. */
Tensor state_room(const StateLayout *layout, const Shape *shape);
