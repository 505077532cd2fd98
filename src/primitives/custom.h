/* A call of a custom operator. As a primitive it has no empty operand and one result, so this says where each of the
 * plug-in's own tensors lies. */
#pragma once

#include "kiln/plugin.h"
#include "primitives/program.h"

struct CustomCall {
    const kiln_plugin_operator *definition;
    const char *name;      /* of the node, for messages */
    kiln_plugin_node node; /* as the shape rule left it */
    /* By input: which operand it is, or -1 if it is empty or left out. */
    int operands[KILN_PLUGIN_MAX_TENSORS];
    /* By output: where it starts in the result, in bytes, or -1 if it is empty. */
    int64_t offsets[KILN_PLUGIN_MAX_TENSORS];
};

/* On the CPU, with the address of each operand and of the result. */
Status custom_run(const CustomCall *call, void *const *operands, void *result, Error *err);
/* Makes sure of a message for a failure of one of a plug-in's functions, which got `err` empty. */
Status custom_outcome(Status status, Error *err);
