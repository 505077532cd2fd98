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
};
