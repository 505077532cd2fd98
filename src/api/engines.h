/* What kiln/runtime.h leaves opaque. */
#pragma once

#include "api/call.h"
#include "jobs/source.h"
#include "kiln/runtime.h"

struct kiln_engine {
    Arena *arena;
    Engine *engine;
    const char *device;
    kiln_port *inputs, *outputs;
    int input_count, output_count;
    kiln_port *optional_inputs;
    int optional_input_count;
    kiln_state *states;
    int state_count;
    int *model_inputs;   /* for each input, which of the model's it is; those have the state too */
    int *public_outputs; /* for each of the model's outputs, which of these it is, or -1 for state */
};
