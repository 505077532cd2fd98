#include "servers/onnxruntime/partition.h"

#include <search.h>

#include "servers/onnxruntime/export.h"

/* Older releases forget what a nested graph captures when they fuse its node. */
enum { RELEASE_THAT_KEEPS_CAPTURES = 30 };

typedef struct Survey {
    Scratch *scratch;
    Partition *partition;
    const kiln_options *options;
    const char *probe_path;
    const OrtLogger *logger;
} Survey;

/* ---- Edges ---- */

static OrtStatus *link_nodes(Scratch *scratch, Partition *partition, const Values *outputs, struct hsearch_data *table)
{
    for (size_t i = 0; i < partition->nodes.count; i++) {
        Placement *placement = &partition->placements[i];
        ENTRY *found;
        TRY(node_reads(scratch, partition->nodes.items[i], &placement->reads));
        ALLOCATE(scratch, placement->producers, placement->reads.count);
        for (size_t j = 0; j < placement->reads.count; j++) {
            hsearch_r((ENTRY){(char *)value_name(placement->reads.items[j])}, FIND, &found, table);
            placement->producers[j] = found ? (int)((Placement *)found->data - partition->placements) : NO_NODE;
        }
        for (size_t j = 0; j < outputs[i].count; j++)
            hsearch_r((ENTRY){(char *)value_name(outputs[i].items[j]), placement}, ENTER, &found, table);
    }
    return NULL;
}

static OrtStatus *read_graph(Scratch *scratch, Partition *partition)
{
    Values *outputs;
    size_t value_count = 0;
    READ_LIST(scratch, partition->nodes, partition->graph, Graph_GetNumNodes, Graph_GetNodes);
    ALLOCATE(scratch, partition->placements, partition->nodes.count);
    ALLOCATE(scratch, outputs, partition->nodes.count);
    for (size_t i = 0; i < partition->nodes.count; i++) {
        READ_LIST(scratch, outputs[i], partition->nodes.items[i], Node_GetNumOutputs, Node_GetOutputs);
        value_count += outputs[i].count;
    }
    struct hsearch_data table = {0};
    if (!hcreate_r(2 * value_count + 1, &table))
        return failure(ORT_FAIL, "out of memory");
    OrtStatus *status = link_nodes(scratch, partition, outputs, &table);
    hdestroy_r(&table);
    return status;
}

/* ---- Asking kiln. These fail with the reason for a refusal. ---- */

/* kiln gives a 4-bit element a whole byte, and ONNX Runtime half of one. */
static OrtStatus *check_ports(const Values *ports)
{
    for (size_t i = 0; i < ports->count; i++) {
        const OrtTensorTypeAndShapeInfo *type = value_tensor_type(ports->items[i]);
        ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
        if (type)
            TRY(ort->GetTensorElementType(type, &element));
        if (!type || element == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4 || element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4)
            return failure(ORT_FAIL, "\"%s\" is not a tensor of whole bytes", value_name(ports->items[i]));
    }
    return NULL;
}

static OrtStatus *check_node(const OrtNode *node)
{
    const char *owner = NULL;
    size_t capture_count;
    TRY(ort->Node_GetEpName(node, &owner));
    if (owner && *owner)
        return failure(ORT_FAIL, "%s has it", owner);
    TRY(ort->Node_GetNumImplicitInputs(node, &capture_count));
    if (capture_count && ort_release < RELEASE_THAT_KEEPS_CAPTURES)
        return failure(ORT_FAIL, "a nested graph that reads outer values needs ONNX Runtime 1.%d",
                       RELEASE_THAT_KEEPS_CAPTURES);
    return NULL;
}

/* Shapes that kiln had to guess may hide a refusal further on, so only one node gets the benefit of the doubt. */
static OrtStatus *probe(const Survey *survey, Nodes nodes, Values reads, Values outputs)
{
    Excerpt excerpt = {survey->partition->graph, nodes, .outputs = outputs};
    ALLOCATE(survey->scratch, excerpt.inputs.items, reads.count);
    for (size_t i = 0; i < reads.count; i++)
        if (!is_constant(reads.items[i]))
            excerpt.inputs.items[excerpt.inputs.count++] = reads.items[i];
    values_make_unique(&excerpt.outputs);
    for (size_t i = 0; i < nodes.count; i++)
        TRY(check_node(nodes.items[i]));
    TRY(check_ports(&excerpt.inputs));
    TRY(check_ports(&excerpt.outputs));
    TRY(export_model(&excerpt, survey->probe_path));
    kiln_error error;
    const kiln_status status = kiln_probe(survey->probe_path, survey->options, &error);
    const bool is_accepted = status == KILN_OK || (status == KILN_BAD_DATA && nodes.count == 1);
    return is_accepted ? NULL : kiln_failure(status, &error);
}

static OrtStatus *probe_graph(const Survey *survey)
{
    const Partition *partition = survey->partition;
    Values inputs, outputs;
    READ_LIST(survey->scratch, inputs, partition->graph, Graph_GetNumInputs, Graph_GetInputs);
    READ_LIST(survey->scratch, outputs, partition->graph, Graph_GetNumOutputs, Graph_GetOutputs);
    return probe(survey, partition->nodes, inputs, outputs);
}

static OrtStatus *probe_node(const Survey *survey, size_t index)
{
    const OrtNode **node = &survey->partition->nodes.items[index];
    Values outputs;
    READ_LIST(survey->scratch, outputs, *node, Node_GetNumOutputs, Node_GetOutputs);
    return probe(survey, (Nodes){node, 1}, survey->partition->placements[index].reads, outputs);
}

static void choose_nodes(const Survey *survey, bool takes_all)
{
    const Partition *partition = survey->partition;
    for (size_t i = 0; i < partition->nodes.count; i++) {
        OrtStatus *refusal = takes_all ? NULL : probe_node(survey, i);
        partition->placements[i].is_taken = !refusal;
        if (!refusal)
            continue;
        const char *name = "", *op_type = "";
        discard(ort->Node_GetName(partition->nodes.items[i], &name));
        discard(ort->Node_GetOperatorType(partition->nodes.items[i], &op_type));
        say(survey->logger, ORT_LOGGING_LEVEL_INFO, "Node \"%s\" (%s) is left to ONNX Runtime. %s", name, op_type,
            ort->GetErrorMessage(refusal));
        discard(refusal);
    }
}

/* ---- Grouping ---- */

/* Each node joins the earliest part that it can: a path that leaves a part may come back only to a later one. */
static void number_parts(const Partition *partition)
{
    for (Placement *node = partition->placements; node < partition->placements + partition->nodes.count; node++) {
        for (size_t i = 0; i < node->reads.count; i++) {
            if (node->producers[i] == NO_NODE)
                continue;
            const Placement *producer = &partition->placements[node->producers[i]];
            const int earliest = producer->part + (producer->is_taken && !node->is_taken);
            if (earliest > node->part)
                node->part = earliest;
        }
    }
}

static bool follows_from_constants(const Placement *node, const bool *is_fixed)
{
    for (size_t i = 0; i < node->reads.count; i++) {
        const int producer = node->producers[i];
        if (producer == NO_NODE ? !is_constant(node->reads.items[i]) : !is_fixed[producer])
            return false;
    }
    return node->is_taken;
}

/* A node that only prepares constants, as a weight's DequantizeLinear does, goes with its readers, so that kiln can
 * fold it into them. If they are not all in one part, ONNX Runtime has it. */
static OrtStatus *move_constants(Scratch *scratch, const Partition *partition)
{
    enum { UNREAD = -1, SCATTERED = -2 };
    const size_t count = partition->nodes.count;
    bool *is_fixed;
    int *readers_part;
    ALLOCATE(scratch, is_fixed, count);
    ALLOCATE(scratch, readers_part, count);
    for (size_t i = 0; i < count; i++) {
        is_fixed[i] = follows_from_constants(&partition->placements[i], is_fixed);
        readers_part[i] = UNREAD;
    }
    for (size_t i = count; i-- > 0;) {
        Placement *node = &partition->placements[i];
        if (is_fixed[i]) {
            node->is_taken = readers_part[i] >= 0;
            node->part = node->is_taken ? readers_part[i] : 0;
        }
        for (size_t j = 0; j < node->reads.count; j++) {
            if (node->producers[j] == NO_NODE)
                continue;
            int *part = &readers_part[node->producers[j]];
            *part = node->is_taken && (*part == UNREAD || *part == node->part) ? node->part : SCATTERED;
        }
    }
    return NULL;
}

static OrtStatus *list_parts(Scratch *scratch, Partition *partition)
{
    const size_t count = partition->nodes.count;
    const OrtNode **listed;
    ALLOCATE(scratch, listed, count);
    ALLOCATE(scratch, partition->parts, count);
    int last = 0;
    for (size_t i = 0; i < count; i++)
        if (partition->placements[i].part > last)
            last = partition->placements[i].part;
    for (int number = 0; number <= last; number++) {
        Nodes part = {listed + partition->taken_count};
        for (size_t i = 0; i < count; i++)
            if (partition->placements[i].is_taken && partition->placements[i].part == number)
                part.items[part.count++] = partition->nodes.items[i];
        if (part.count)
            partition->parts[partition->part_count++] = part;
        partition->taken_count += part.count;
    }
    return NULL;
}

static OrtStatus *survey_graph(const Survey *survey)
{
    TRY(read_graph(survey->scratch, survey->partition));
    const bool takes_all = !discard(probe_graph(survey));
    choose_nodes(survey, takes_all);
    number_parts(survey->partition);
    if (!takes_all)
        TRY(move_constants(survey->scratch, survey->partition));
    return list_parts(survey->scratch, survey->partition);
}

OrtStatus *partition_graph(Scratch *scratch, const OrtGraph *graph, const Settings *settings, const char *probe_path,
                           const OrtLogger *logger, Partition *partition)
{
    *partition = (Partition){graph};
    kiln_options *options = NULL;
    OrtStatus *status = settings_apply(settings, &options);
    if (!status)
        status = survey_graph(&(Survey){scratch, partition, options, probe_path, logger});
    kiln_options_destroy(options);
    return status;
}
