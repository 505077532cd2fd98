#include "engine/faults.h"

#include <inttypes.h>

#include "graph/rewrite.h"
#include "ops/indices.h"

static Status fail_at_site(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph;
    const IndexFault *fault = state;
    if (index_site(node) != fault->site)
        return KILN_OK;
    return fail(err, KILN_BAD_DATA, "the index %" PRId64 " is outside a range of %" PRIu32, fault->index,
                fault->extent);
}

Status fail_for_index(const Model *model, const IndexFault *fault, Error *err)
{
    IndexFault copy = *fault;
    if (graph_visit(model->graph, fail_at_site, &copy, err) == KILN_OK)
        error_set(err, "an index is out of range");
    return KILN_BAD_DATA;
}
