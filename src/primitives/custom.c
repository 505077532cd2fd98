#include "primitives/custom.h"

Status custom_outcome(Status status, Error *err)
{
    if (status == KILN_OK)
        return KILN_OK;
    err->message[sizeof err->message - 1] = 0;
    if (!*err->message)
        error_set(err, "the plug-in failed, and did not say why");
    /* These two mean something else on their way up. */
    return status == KILN_CANCELLED || status == KILN_CHECK_MISSED ? KILN_BAD_DATA : status;
}

Status custom_run(const CustomCall *call, void *const *operands, void *result, Error *err)
{
    kiln_plugin_node node = call->node;
    for (int i = 0; i < node.input_count; i++)
        node.inputs[i].data = call->operands[i] < 0 ? NULL : operands[call->operands[i]];
    for (int i = 0; i < node.output_count; i++)
        node.outputs[i].data = call->offsets[i] < 0 ? NULL : (char *)result + call->offsets[i];
    *err->message = 0;
    return add_context(err, custom_outcome(call->definition->run(&node, err), err), "node \"%s\" (%s)", call->name,
                       call->definition->name);
}
