#include "ops/custom.h"

#include <dlfcn.h>
#include <string.h>

#include "graph/rewrite.h"
#include "ops/algebra.h"
#include "ops/ops.h"
#include "primitives/custom.h"

enum { MOST_KNOWN_ELEMENTS = 1024, OUTPUT_ALIGNMENT = 16, WORD_BYTES = 8, MOST_ATTRIBUTES = 64 };
_Static_assert((int)KILN_PLUGIN_MAX_TENSORS <= MAX_OPERANDS && (int)KILN_PLUGIN_MAX_RANK == MAX_MODEL_RANK,
               "a primitive holds whatever a plug-in may be given");

typedef struct CustomOperator {
    Operator entry; /* first, so that a node's `custom` leads to the rest */
    const kiln_plugin_operator *definition;
    const char *library;
} CustomOperator;

static const kiln_plugin_operator *definition_of(const Node *node)
{
    return ((const CustomOperator *)node->custom)->definition;
}

/* ---- The node, as the plug-in sees it ---- */

/* With types, but no shapes. `attributes` has room for all of the node's. */
static kiln_plugin_node describe_node(const Node *node, kiln_plugin_attribute *attributes)
{
    const kiln_plugin_operator *definition = definition_of(node);
    kiln_plugin_node described = {attributes, node->attributes.count, node->inputs.count, definition->output_count};
    for (int i = 0; i < node->attributes.count; i++) {
        const Attribute *given = &node->attributes.items[i];
        attributes[i] = (kiln_plugin_attribute){given->name, given->count, given->ints, given->floats, given->strings};
    }
    for (int i = 0; i < node->inputs.count; i++)
        described.inputs[i].type = input_type(node, i);
    return described;
}

static DType type_from_plugin(const Node *node, int output)
{
    const kiln_plugin_operator *definition = definition_of(node);
    if (!definition->output_type)
        return input_type(node, 0);
    kiln_plugin_attribute attributes[MOST_ATTRIBUTES];
    const kiln_plugin_node described = describe_node(node, attributes);
    return definition->output_type(&described, output);
}

/* Of all that the result depends on, beside the operands. */
static uint64_t identify(const CustomCall *call)
{
    const kiln_plugin_operator *definition = call->definition;
    uint64_t hash = hash_bytes(definition->domain, strlen(definition->domain), 0);
    hash = hash_bytes(definition->name, strlen(definition->name), hash);
    for (int i = 0; i < call->node.attribute_count; i++) {
        const kiln_plugin_attribute *attribute = &call->node.attributes[i];
        hash = hash_bytes(attribute->name, strlen(attribute->name), hash);
        if (attribute->ints)
            hash = hash_bytes(attribute->ints, attribute->count * sizeof(int64_t), hash);
        if (attribute->floats)
            hash = hash_bytes(attribute->floats, attribute->count * sizeof(float), hash);
        if (attribute->strings)
            for (int j = 0; j < attribute->count; j++)
                hash = hash_bytes(attribute->strings[j], strlen(attribute->strings[j]), hash);
    }
    for (int i = 0; i < call->node.input_count; i++) {
        const kiln_plugin_tensor *input = &call->node.inputs[i];
        hash = hash_bytes(input->dims, input->rank * sizeof(int64_t), hash_number(input->type, hash));
    }
    return hash;
}

/* ---- Lowering ---- */

static Prims take_inputs(Op *op, CustomCall *call)
{
    Prims operands = {0};
    for (int i = 0; i < op->in_count; i++) {
        Prim *x = op->in[i];
        kiln_plugin_tensor *input = &call->node.inputs[i];
        call->operands[i] = -1;
        if (!x)
            continue;
        input->rank = (int)op_input_of_rank(op, i, 0, KILN_PLUGIN_MAX_RANK)->shape.rank;
        memcpy(input->dims, x->shape.dims, sizeof input->dims);
        if (!shape_count(&x->shape))
            continue;
        if (x->is_constant && shape_count(&x->shape) <= MOST_KNOWN_ELEMENTS)
            input->data = tensor_convert(op->arena, prim_value(op->p, x), x->type).data;
        call->operands[i] = operands.count;
        PUSH(op->arena, operands, x);
    }
    if (!operands.count) /* a kernel has one at least */
        PUSH(op->arena, operands, prim_number(op->p, KILN_F32, 0));
    return operands;
}

static Shape output_shape(const kiln_plugin_tensor *output)
{
    if (output->rank < 0 || output->rank > KILN_PLUGIN_MAX_RANK || !dtype_is_supported(output->type))
        raise_error(KILN_BAD_MODEL, "the plug-in gives an output of rank %d and type %s", output->rank,
                    dtype_name(output->type));
    return checked_shape(shape_from_ints((Ints){output->dims, output->rank}));
}

/* The elements that start `offset` bytes into a list of 64-bit words. */
static Prim *unpack(Program *p, Prim *words, int64_t offset, DType type, const Shape *shape)
{
    const int size = dtype_size(type), each = WORD_BYTES / size;
    const int64_t count = shape_count(shape), word_count = ceil_div(count, each);
    Prim *shifts = prim_cast(p, with_integer(p, SCALAR_MUL, index_along(p, each, 1, 2), 8 * (int64_t)size), KILN_U64);
    Prim *own = unsqueeze(p, prim_slice(p, words, 0, offset / WORD_BYTES, word_count, 1), 1);
    const DType bits = size == 1 ? KILN_U8 : size == 2 ? KILN_U16 : size == 4 ? KILN_U32 : KILN_U64;
    Prim *parts = prim_cast(p, prim_binary(p, SCALAR_SHIFT_RIGHT, own, shifts), bits);
    parts = prim_slice(p, reshape_to(p, parts, SHAPE(word_count * each)), 0, 0, count, 1);
    return reshape_to(p, prim_cast_by(p, type == KILN_BOOL ? SCALAR_CAST : SCALAR_BIT_CAST, parts, type), *shape);
}

/* The outputs lie one after another in the primitive's result, which has their type if they share one. */
static void give_outputs(Op *op, CustomCall *call, const Prims *operands)
{
    Program *p = op->p;
    const kiln_plugin_tensor *outputs = call->node.outputs;
    Shape shapes[KILN_PLUGIN_MAX_TENSORS];
    DType common = outputs[0].type;
    int64_t bytes = 0;
    for (int i = 0; i < call->node.output_count; i++) {
        shapes[i] = output_shape(&outputs[i]);
        bytes = round_up(bytes, OUTPUT_ALIGNMENT);
        call->offsets[i] = shape_count(&shapes[i]) ? bytes : -1;
        bytes = checked_add(bytes, shape_count(&shapes[i]) * dtype_size(outputs[i].type));
        common = outputs[i].type == common ? common : KILN_U64;
    }
    const Shape whole = SHAPE(ceil_div(bytes, dtype_size(common)));
    Prim *result = prim_custom(p, call, identify(call), operands->items, operands->count, common, &whole);
    for (int i = 0; i < call->node.output_count; i++) {
        const int64_t offset = max_i64(call->offsets[i], 0), count = shape_count(&shapes[i]);
        if (outputs[i].type == common)
            op_output(op, i, reshape_to(p, prim_slice(p, result, 0, offset / dtype_size(common), count, 1), shapes[i]));
        else
            op_output(op, i, unpack(p, result, offset, outputs[i].type, &shapes[i]));
    }
}

static void lower_custom(Op *op)
{
    const Node *node = op->node;
    CustomCall *call = NEW(op->arena, CustomCall);
    *call = (CustomCall){definition_of(node), node->name,
                         describe_node(node, NEW_ARRAY(op->arena, kiln_plugin_attribute, node->attributes.count))};
    const Prims operands = take_inputs(op, call);
    for (int i = 0; i < call->node.output_count; i++)
        call->node.outputs[i].type = type_from_plugin(node, i);
    kiln_plugin_node shaped = call->node;
    Error err = {0};
    const Status status = custom_outcome(call->definition->shape(&shaped, &err), &err);
    if (status != KILN_OK)
        raise_error(status, "%s", err.message);
    memcpy(call->node.outputs, shaped.outputs, sizeof shaped.outputs);
    give_outputs(op, call, &operands);
}

/* ---- Loading ---- */

typedef struct Registry {
    Arena *arena;
    VEC(CustomOperator *) operators;
} Registry;

static const CustomOperator *find_custom(const Registry *registry, const char *domain, const char *name)
{
    for (int i = 0; i < registry->operators.count; i++) {
        const CustomOperator *custom = registry->operators.items[i];
        if (!strcmp(custom->entry.name, name) && !strcmp(custom->entry.domain, domain))
            return custom;
    }
    return NULL;
}

static Status add_operator(Registry *registry, const char *library, const kiln_plugin_operator *given, Error *err)
{
    if (!given->domain || !given->name || !given->shape || !given->run)
        return fail(err, KILN_BAD_USAGE, "each operator needs a domain, a name, and the functions shape and run");
    if (given->min_inputs < 0 || given->max_inputs < given->min_inputs || given->max_inputs > KILN_PLUGIN_MAX_TENSORS ||
        given->output_count < 1 || given->output_count > KILN_PLUGIN_MAX_TENSORS)
        return fail(err, KILN_BAD_USAGE, "%s must have up to %d inputs, and from 1 to %d outputs", given->name,
                    KILN_PLUGIN_MAX_TENSORS, KILN_PLUGIN_MAX_TENSORS);
    const Operator *own = operator_find(&(Node){.op_type = given->name, .domain = given->domain});
    if (own && !(own->domain && !strcmp(own->domain, ANY_DOMAIN)))
        return fail(err, KILN_BAD_USAGE, "%s is a standard operator, which a plug-in cannot replace", given->name);
    const CustomOperator *earlier = find_custom(registry, given->domain, given->name);
    if (earlier && earlier->definition != given)
        return fail(err, KILN_BAD_USAGE, "%s is defined by %s too", given->name, earlier->library);
    CustomOperator *custom = NEW(registry->arena, CustomOperator);
    *custom = (CustomOperator){{given->name, given->min_inputs, given->max_inputs, given->output_count, lower_custom,
                                type_from_plugin, .domain = given->domain},
                               given,
                               library};
    PUSH(registry->arena, registry->operators, custom);
    return KILN_OK;
}

static Status load_library(Registry *registry, const char *path, Error *err)
{
    /* A bare name is a file here too, and is not searched for. */
    void *library = dlopen(strchr(path, '/') ? path : arena_format(registry->arena, "./%s", path), RTLD_NOW);
    if (!library)
        return fail(err, KILN_IO_FAILED, "it cannot be loaded: %s", dlerror());
    const kiln_plugin *(*describe)(void) = dlsym(library, "kiln_plugin_describe");
    const kiln_plugin *plugin = describe ? describe() : NULL;
    if (!plugin)
        return fail(err, KILN_BAD_USAGE, "it is not a kiln plug-in, since no kiln_plugin_describe gives its operators");
    if (plugin->version < 1 || plugin->version > KILN_PLUGIN_VERSION)
        return fail(err, KILN_UNSUPPORTED, "it is for version %d of the interface, and this kiln has version %d",
                    plugin->version, KILN_PLUGIN_VERSION);
    for (int i = 0; i < plugin->operator_count; i++)
        TRY(add_operator(registry, path, &plugin->operators[i], err));
    return KILN_OK;
}

static Status bind_node(void *registry, Graph *graph, Node *node, Error *err)
{
    (void)graph;
    const CustomOperator *custom = find_custom(registry, node->domain, node->op_type);
    if (!custom)
        return KILN_OK;
    if (node->inputs.count > custom->entry.max_inputs || node->outputs.count > custom->entry.max_outputs)
        return fail(err, KILN_BAD_MODEL, "%d inputs and %d outputs are more than %s gives the operator",
                    node->inputs.count, node->outputs.count, custom->library);
    if (node->attributes.count > MOST_ATTRIBUTES)
        return fail(err, KILN_UNSUPPORTED, "a custom operator may have %d attributes at most", MOST_ATTRIBUTES);
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].tensor || node->attributes.items[i].graph)
            return fail(err, KILN_UNSUPPORTED, "its attribute %s is a tensor or a graph, which a plug-in cannot take",
                        node->attributes.items[i].name);
    node->custom = &custom->entry;
    return KILN_OK;
}

Status ops_bind_plugins(Model *model, const Names *libraries, Error *err)
{
    Registry registry = {model->arena};
    for (int i = 0; i < libraries->count; i++) {
        const char *path = arena_string(model->arena, libraries->items[i]);
        TRY(add_context(err, load_library(&registry, path, err), "--plugin %s", path));
    }
    return add_context(err, graph_visit(model->graph, bind_node, &registry, err), "%s", model->path);
}
