/* Raising a model's opset: one rule for each change of an operator that is not a mere extension. */
#include <string.h>

#include "graph/rewrite.h"
#include "onnx/attributes.h"
#include "onnx/onnx.h"

enum { FIRST_WHOLE_OPSET = 7, ALLOWZERO_OPSET = 14 };

typedef struct Upgrade {
    Model *model;
    int opset;
    bool needs_allowzero;
} Upgrade;

typedef struct OldNode {
    Upgrade *upgrade;
    Model *model;
    Graph *graph;
    Node *node;
    const char *old_op_type;
    Error *err;
} OldNode;

/* ---- Edits that the rules share ---- */

static const char *name_for(const OldNode *site, const char *part)
{
    return arena_format(site->model->arena, "%s/%s", site->node->name, part);
}

static Value *add_constant(const OldNode *site, const char *part, const Tensor *tensor, DType type)
{
    const Tensor copy = tensor_convert(site->model->arena, tensor, type);
    return graph_add_initializer(site->model, site->graph, name_for(site, part), &copy);
}

static Value *add_ints(const OldNode *site, const char *part, Shape items)
{
    return add_constant(site, part, &(Tensor){KILN_I64, SHAPE(items.rank), items.dims}, KILN_I64);
}

static Value *add_before(const OldNode *site, const char *op_type, Value *a, Value *b)
{
    return graph_add_operation(site->model, site->graph, site->node, op_type, name_for(site, op_type),
                               (Value *[]){a, b}, 2);
}

static void ints_to_input(const OldNode *site, const char *name, int index)
{
    const Attribute *list = node_attribute(site->node, name, ATTRIBUTE_INTS);
    if (list && list->count)
        node_set_input(site->model, site->node, index,
                       add_constant(site, name, &(Tensor){KILN_I64, SHAPE(list->count), (void *)list->ints}, KILN_I64));
    node_remove_attribute(site->node, name);
}

/* The input takes the type of the node's first. */
static void float_to_input(const OldNode *site, const char *name, int index)
{
    const Attribute *number = node_attribute(site->node, name, ATTRIBUTE_FLOAT);
    const Value *x = node_input(site->node, 0);
    const DType type = x && dtype_is_supported(x->type) ? x->type : KILN_F32;
    if (number)
        node_set_input(site->model, site->node, index,
                       add_constant(site, name, &(Tensor){KILN_F32, .data = (void *)number->floats}, type));
    node_remove_attribute(site->node, name);
}

static void set_string(const OldNode *site, const char *name, const char *text)
{
    const char *const *strings = arena_copy(site->model->arena, &text, sizeof text);
    node_set_attribute(site->model, site->node, (Attribute){name, ATTRIBUTE_STRING, 1, .strings = strings});
}

static void set_float(const OldNode *site, const char *name, float number)
{
    const float *floats = arena_copy(site->model->arena, &number, sizeof number);
    node_set_attribute(site->model, site->node, (Attribute){name, ATTRIBUTE_FLOAT, 1, .floats = floats});
}

/* ---- The rules ---- */

static Status refuse_old_broadcast(const OldNode *site)
{
    if (node_int(site->node, "broadcast", 0) && node_attribute(site->node, "axis", ATTRIBUTE_INT))
        return fail(site->err, KILN_UNSUPPORTED, "it broadcasts as before opset 7; export at a newer opset");
    node_remove_attribute(site->node, "broadcast");
    node_remove_attribute(site->node, "is_test");
    return KILN_OK;
}

static Status batch_norm_9(const OldNode *site)
{
    if (!node_int(site->node, "spatial", 1))
        return fail(site->err, KILN_UNSUPPORTED, "spatial=0 is not supported; export at opset 9 or later");
    node_remove_attribute(site->node, "spatial");
    return KILN_OK;
}

static Status batch_norm_14(const OldNode *site)
{
    for (; site->node->outputs.count > 1; site->node->outputs.count--)
        if (node_output(site->node, site->node->outputs.count - 1))
            return fail(site->err, KILN_UNSUPPORTED, "it is in training form; export the model for inference");
    return KILN_OK;
}

/* Everything had a batch axis first, so the node becomes a Scan over that axis of a Scan of the new kind. */
static Status scan_9(const OldNode *site)
{
    Model *model = site->model;
    Node *outer = site->node;
    if (node_input(outer, 0) || !outer->inputs.count)
        return fail(site->err, KILN_UNSUPPORTED, "sequence_lens is not supported; export at opset 9 or later");
    Graph *body = NEW(model->arena, Graph);
    body->name = "one_of_the_batch";
    Node *inner = graph_add_node(model, body, NULL, "Scan", outer->name);
    for (int i = 0; i < outer->attributes.count; i++) {
        Attribute attribute = outer->attributes.items[i];
        attribute.name = strcmp(attribute.name, "directions") != 0 ? attribute.name : "scan_input_directions";
        node_set_attribute(model, inner, attribute);
    }
    outer->attributes.count = 0;
    outer->inputs = (Values){outer->inputs.items + 1, outer->inputs.count - 1, outer->inputs.count - 1};
    for (int i = 0; i < outer->inputs.count; i++) {
        node_add_input(model, inner, model_add_value(model, name_for(site, "in"), KILN_NO_TYPE));
        PUSH(model->arena, body->inputs, inner->inputs.items[i]);
    }
    for (int i = 0; i < outer->outputs.count; i++) {
        node_add_output(model, inner, model_add_value(model, name_for(site, "out"), KILN_NO_TYPE));
        PUSH(model->arena, body->outputs, inner->outputs.items[i]);
    }
    node_set_attribute(model, outer, (Attribute){"body", ATTRIBUTE_GRAPH, 1, .graph = body});
    node_set_int(model, outer, "num_scan_inputs", outer->inputs.count);
    return KILN_OK;
}

static Status upsample_9(const OldNode *site)
{
    const Attribute *scales = node_attribute(site->node, "scales", ATTRIBUTE_FLOATS);
    if (scales) {
        const Tensor list = {KILN_F32, SHAPE(scales->count), (void *)scales->floats};
        node_set_input(site->model, site->node, 1, add_constant(site, "scales", &list, KILN_F32));
    }
    node_remove_attribute(site->node, "scales");
    return KILN_OK;
}

static Status upsample_10(const OldNode *site)
{
    site->node->op_type = "Resize";
    return KILN_OK;
}

static Status slice_10(const OldNode *site)
{
    ints_to_input(site, "starts", 1);
    ints_to_input(site, "ends", 2);
    ints_to_input(site, "axes", 3);
    return KILN_OK;
}

static Status top_k_10(const OldNode *site)
{
    node_set_input(site->model, site->node, 1, add_ints(site, "k", SHAPE(node_int(site->node, "k", -1))));
    node_remove_attribute(site->node, "k");
    return KILN_OK;
}

static Status clip_11(const OldNode *site)
{
    float_to_input(site, "min", 1);
    float_to_input(site, "max", 2);
    return KILN_OK;
}

static Status pad_11(const OldNode *site)
{
    ints_to_input(site, "pads", 1);
    float_to_input(site, "value", 2);
    return KILN_OK;
}

static void respell_resize(OldNode site, Node *node, Value *scales, const char *nearest_mode)
{
    site.node = node;
    node_set_input(site.model, node, 1, add_constant(&site, "roi", &(Tensor){KILN_F32, SHAPE(0)}, KILN_F32));
    node_set_input(site.model, node, 2, scales);
    set_string(&site, "coordinate_transformation_mode", "asymmetric");
    set_string(&site, "nearest_mode", nearest_mode);
}

/* The old nearest neighbour rounds down along an axis that it enlarges, and up along one that it shrinks. If it may do
 * both, it becomes two nodes. */
static Status resize_11(const OldNode *site)
{
    Value *x = node_input(site->node, 0), *scales = node_input(site->node, 1);
    if (!x || !scales)
        return fail(site->err, KILN_BAD_MODEL, "it needs an input and scales");
    const Tensor *known = scales->default_value ? NULL : scales->constant;
    bool may_shrink = !known && strcmp(site->old_op_type, "Upsample") != 0, may_enlarge = !known;
    const int64_t known_count = known ? shape_count(&known->shape) : 0;
    for (int64_t i = 0; i < known_count; i++) {
        may_shrink |= tensor_get(known, i) < 1;
        may_enlarge |= tensor_get(known, i) > 1;
    }
    if (!may_shrink || !may_enlarge || strcmp(node_string(site->node, "mode", "nearest"), "nearest") != 0) {
        respell_resize(*site, site->node, scales, may_shrink ? "ceil" : "floor");
        return KILN_OK;
    }
    Value *one = add_constant(site, "one", &(Tensor){KILN_F32, .data = &(float){1}}, KILN_F32);
    Value *shrinking = add_before(site, "Min", scales, one), *enlarging = add_before(site, "Max", scales, one);
    Value *shrunk = site->node->inputs.items[0] = add_before(site, "Resize", x, NULL);
    respell_resize(*site, shrunk->producer, shrinking, "ceil");
    respell_resize(*site, site->node, enlarging, "floor");
    return KILN_OK;
}

static Status scatter_11(const OldNode *site)
{
    site->node->op_type = "ScatterElements";
    return KILN_OK;
}

static Status dropout_12(const OldNode *site)
{
    node_remove_attribute(site->node, "ratio");
    return KILN_OK;
}

/* These used to work on all the axes from `axis` on, as one. */
static Status softmax_13(const OldNode *site)
{
    Node *node = site->node;
    Value *x = node_input(node, 0), *y = node_output(node, 0);
    const int64_t axis = node_int(node, "axis", 1);
    node_set_int(site->model, node, "axis", -1);
    if (!x || !y || axis == -1 || (x->declared.has_rank && axis == x->declared.shape.rank - 1))
        return KILN_OK;
    Value *shape = add_before(site, "Shape", x, NULL), *rows = add_before(site, "Flatten", x, NULL);
    node_set_int(site->model, rows->producer, "axis", axis);
    node->inputs.items[0] = rows;
    Node *restore = graph_add_node(site->model, site->graph, node->next, "Reshape", name_for(site, "Reshape"));
    node_add_input(site->model, restore, value_detach(site->model, y, name_for(site, "rows"), y->type));
    node_add_input(site->model, restore, shape);
    node_add_output(site->model, restore, y);
    node_set_int(site->model, restore, "allowzero", 1); /* or an extent of 0 would be copied from the rows */
    site->upgrade->needs_allowzero = true;
    return KILN_OK;
}

static Status axes_become_input(const OldNode *site)
{
    ints_to_input(site, "axes", 1);
    return KILN_OK;
}

static Status split_13(const OldNode *site)
{
    ints_to_input(site, "split", 1);
    return KILN_OK;
}

static Status roi_align_16(const OldNode *site)
{
    set_string(site, "coordinate_transformation_mode", "output_half_pixel");
    return KILN_OK;
}

static Status split_18(const OldNode *site)
{
    if (!node_input(site->node, 1))
        node_set_int(site->model, site->node, "num_outputs", site->node->outputs.count);
    return KILN_OK;
}

static Status dft_20(const OldNode *site)
{
    int64_t axis = node_int(site->node, "axis", 1);
    node_set_input(site->model, site->node, 2,
                   add_constant(site, "axis", &(Tensor){KILN_I64, .data = &axis}, KILN_I64));
    node_remove_attribute(site->node, "axis");
    return KILN_OK;
}

static Status grid_sample_20(const OldNode *site)
{
    const char *mode = node_string(site->node, "mode", "bilinear");
    set_string(site, "mode", strncmp(mode, "bi", 2) != 0 ? mode : mode + 2);
    return KILN_OK;
}

/* The scale and the bias were one for each group, and are now one for each channel. */
static Status group_norm_21(const OldNode *site)
{
    if (!node_input(site->node, 0) || !node_input(site->node, 1) || !node_input(site->node, 2))
        return KILN_OK;
    Value *shape = add_before(site, "Shape", node_input(site->node, 0), NULL);
    Value *channels = add_before(site, "Gather", shape, add_ints(site, "channel_axis", SHAPE(1)));
    for (int i = 1; i <= 2; i++) {
        Value *given = node_input(site->node, i);
        Value *repeats = add_before(site, "Div", channels, add_before(site, "Shape", given, NULL));
        Value *column = add_before(site, "Reshape", given, add_ints(site, "column", SHAPE(-1, 1)));
        site->node->inputs.items[i] =
            add_before(site, "Reshape", add_before(site, "Expand", column, repeats), channels);
    }
    return KILN_OK;
}

/* From here on it is a function, which ONNX's checker cannot expand without its axes. */
static Status mean_variance_13(const OldNode *site)
{
    static const int64_t axes[] = {0, 2, 3};
    if (!node_attribute(site->node, "axes", ATTRIBUTE_INTS))
        node_set_attribute(site->model, site->node, (Attribute){"axes", ATTRIBUTE_INTS, COUNT_OF(axes), .ints = axes});
    return KILN_OK;
}

static Status hamming_29(const OldNode *site)
{
    set_float(site, "alpha", 25.0F / 46);
    set_float(site, "beta", 21.0F / 46);
    return KILN_OK;
}

typedef struct Rule {
    int opset;            /* that made the change */
    const char *op_types; /* each between spaces */
    Status (*apply)(const OldNode *site);
} Rule;

static const Rule RULES[] = {
    {7, " Add And BatchNormalization Div Dropout Equal Gemm Greater Less Mul Or Pow Sub Xor ", refuse_old_broadcast},
    {9, " BatchNormalization ", batch_norm_9},
    {9, " Scan ", scan_9},
    {9, " Upsample ", upsample_9},
    {10, " Upsample ", upsample_10},
    {10, " Slice ", slice_10},
    {10, " TopK ", top_k_10},
    {11, " Clip ", clip_11},
    {11, " Pad ", pad_11},
    {11, " Resize ", resize_11},
    {11, " Scatter ", scatter_11},
    {12, " Dropout ", dropout_12},
    {13, " Hardmax LogSoftmax Softmax ", softmax_13},
    {13, " ReduceSum Squeeze Unsqueeze ", axes_become_input},
    {13, " MeanVarianceNormalization ", mean_variance_13},
    {13, " Split ", split_13},
    {14, " BatchNormalization ", batch_norm_14},
    {16, " RoiAlign ", roi_align_16},
    {18, " ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare ",
     axes_become_input},
    {18, " Split ", split_18},
    {20, " DFT ", dft_20},
    {20, " GridSample ", grid_sample_20},
    {21, " GroupNormalization ", group_norm_21},
    {29, " HammingWindow ", hamming_29},
};

/* Not every change before opset 7 has a rule. An attribute that is left over shows one that has none. */
static Status refuse_leftovers(const OldNode *site)
{
    node_remove_attribute(site->node, "consumed_inputs"); /* a hint to reuse memory */
    node_remove_attribute(site->node, "output_sequence");
    if (onnx_check_attributes(site->node, site->upgrade->opset, site->err) == KILN_OK)
        return KILN_OK;
    return fail(site->err, KILN_UNSUPPORTED, "its form is from before opset 7; export at a newer opset");
}

static Status upgrade_node(void *state, Graph *graph, Node *node, Error *err)
{
    Upgrade *upgrade = state;
    const OldNode site = {upgrade, upgrade->model, graph, node, node->op_type, err};
    if (*node->domain)
        return KILN_OK;
    for (const Rule *rule = RULES; rule < RULES + COUNT_OF(RULES); rule++)
        if (rule->opset > upgrade->model->opset && rule->opset <= upgrade->opset && node_is_any(node, rule->op_types))
            TRY(rule->apply(&site));
    return upgrade->model->opset < FIRST_WHOLE_OPSET ? refuse_leftovers(&site) : KILN_OK;
}

Status onnx_upgrade(Model *model, int opset, Error *err)
{
    if (model->opset >= opset)
        return KILN_OK;
    Upgrade upgrade = {model, opset};
    TRY(graph_visit(model->graph, upgrade_node, &upgrade, err));
    model->opset = opset;
    TRY(model_verify(model, err));
    return upgrade.needs_allowzero ? onnx_upgrade(model, ALLOWZERO_OPSET, err) : KILN_OK;
}
