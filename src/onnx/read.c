/* From messages to a Model. Functions are inlined, Constant nodes become initializers, and nodes are put in order. */
#include <inttypes.h>
#include <string.h>

#include "base/file_kinds.h"
#include "onnx/attributes.h"
#include "onnx/frozen_inputs.h"
#include "onnx/onnx.h"
#include "onnx/small_floats.h"
#include "onnx/tensors.h"
#include "onnx/vendor.h"

enum { MAX_WAITING_NODES = 2000, SPARSE_TENSOR_ATTRIBUTE = 11 };

typedef struct Reader {
    Model *model;
    const OnnxModel *message;
    TensorStore store;
    int node_count, waiting_nodes;
    Values small_floats;
    bool is_stored_engine; /* which must open as it did when it was built */
    Error *err;
} Reader;

typedef enum Progress { NOT_READ, BEING_READ, READ } Progress;

typedef struct PendingNode {
    const OnnxNode *message;
    Progress progress;
} PendingNode;

typedef struct Definition {
    Value *value; /* null for an input that a call leaves out */
    PendingNode *producer;
} Definition;

/* The names of a graph, or of one call of a function. */
typedef struct Scope {
    Reader *reader;
    Graph *graph; /* that gets the nodes */
    Table definitions;
    struct Scope *outer;
    const char *prefix; /* for new names */

    /* Within a function: */
    const OnnxFunction *function;
    const OnnxNode *call;
    struct Scope *caller;
} Scope;

static Status read_node(Scope *scope, PendingNode *pending);
static Status read_graph(Reader *reader, Scope *outer, const OnnxGraph *message, Graph *graph);

/* ---- Names ---- */

static Status bind(Scope *scope, const char *name, Value *value, PendingNode *producer)
{
    Arena *arena = scope->reader->model->arena;
    if (table_get_name(&scope->definitions, name))
        return fail(scope->reader->err, KILN_BAD_MODEL, "\"%s\" is defined twice", name);
    table_set_name(arena, &scope->definitions, name,
                   arena_copy(arena, &(Definition){value, producer}, sizeof(Definition)));
    return KILN_OK;
}

static Value *new_value(Scope *scope, const char *name)
{
    Model *model = scope->reader->model;
    return model_add_value(model, arena_format(model->arena, "%s%s", scope->prefix, name), KILN_NO_TYPE);
}

/* An empty name stands for an absent value, even if the file gives it to an input or an initializer. */
static Value *own_value(const Scope *scope, const char *name)
{
    const Definition *definition = *name ? table_get_name(&scope->definitions, name) : NULL;
    return definition ? definition->value : NULL;
}

/* Reads the producer first if the file lists it later. An empty name gives null. */
static Status look_up(Scope *scope, const char *name, Value **value)
{
    *value = NULL;
    if (!*name)
        return KILN_OK;
    for (Scope *at = scope; at; at = at->outer) {
        const Definition *definition = table_get_name(&at->definitions, name);
        if (!definition)
            continue;
        if (definition->producer && definition->producer->progress == BEING_READ)
            return fail(scope->reader->err, KILN_BAD_MODEL, "\"%s\" depends on itself", name);
        *value = definition->value;
        return definition->producer ? read_node(at, definition->producer) : KILN_OK;
    }
    return fail(scope->reader->err, KILN_BAD_MODEL, "nothing defines \"%s\"", name);
}

/* ---- Attributes ---- */

static const OnnxAttribute *find_attribute(OnnxAttribute *const *attributes, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++)
        if (!strcmp(attributes[i]->name, name))
            return attributes[i];
    return NULL;
}

/* Follows references to the attributes of calls, and gives the scope in which the result was written. */
static const OnnxAttribute *resolve_attribute(Scope **scope, const OnnxAttribute *attribute)
{
    const Scope *inside = *scope;
    if (!attribute || !*attribute->refers_to)
        return attribute;
    if (!inside->call)
        return NULL;
    *scope = inside->caller;
    const OnnxAttribute *given =
        find_attribute(inside->call->attributes, inside->call->n_attributes, attribute->refers_to);
    given = resolve_attribute(scope, given);
    return given ? given
                 : find_attribute(inside->function->defaults, inside->function->n_defaults, attribute->refers_to);
}

static Status read_tensor_attribute(Reader *reader, const OnnxAttribute *message, Attribute *attribute)
{
    Tensor *tensor = NEW(reader->model->arena, Tensor);
    attribute->kind = ATTRIBUTE_TENSOR;
    attribute->tensor = tensor;
    if (message->tensor)
        return tensor_read(&reader->store, message->tensor, tensor, reader->err);
    if (message->sparse_tensor)
        return sparse_tensor_read(&reader->store, message->sparse_tensor, tensor, reader->err);
    return fail(reader->err, KILN_BAD_MODEL, "it has no tensor");
}

/* As two integers: the type of the elements, and whether they are in a sequence. */
static Attribute type_as_attribute(Arena *arena, const char *name, const OnnxHeldType *type)
{
    const OnnxTensorType *tensor =
        type->sequence && type->sequence->element ? type->sequence->element->tensor : type->tensor;
    const int64_t numbers[] = {tensor ? tensor->element_type : KILN_NO_TYPE, type->sequence != NULL};
    return (Attribute){name, ATTRIBUTE_INTS, COUNT_OF(numbers), .ints = arena_copy(arena, numbers, sizeof numbers)};
}

/* Leaves the kind zero for those, such as lists of graphs, that no supported operator has. */
static Status read_attribute(Scope *scope, const OnnxAttribute *message, Attribute *attribute)
{
    static const char *const no_text = "";
    const AttributeKind kind = message->kind;
    const char *name = attribute->name;
    if (kind == ATTRIBUTE_FLOAT)
        *attribute = (Attribute){name, kind, 1, .floats = &message->real};
    else if (kind == ATTRIBUTE_INT)
        *attribute = (Attribute){name, kind, 1, .ints = &message->integer};
    else if (kind == ATTRIBUTE_STRING)
        *attribute =
            (Attribute){name, kind, 1, .strings = message->text ? (const char *const *)&message->text : &no_text};
    else if (kind == ATTRIBUTE_FLOATS)
        *attribute = (Attribute){name, kind, (int)message->n_reals, .floats = message->reals};
    else if (kind == ATTRIBUTE_INTS)
        *attribute = (Attribute){name, kind, (int)message->n_integers, .ints = message->integers};
    else if (kind == ATTRIBUTE_STRINGS)
        *attribute = (Attribute){name, kind, (int)message->n_texts, .strings = (const char *const *)message->texts};
    else if (kind == ATTRIBUTE_TENSOR || message->kind == SPARSE_TENSOR_ATTRIBUTE)
        return read_tensor_attribute(scope->reader, message, attribute);
    else if (message->held_type)
        *attribute = type_as_attribute(scope->reader->model->arena, name, message->held_type);
    else if (!message->kind)
        return fail(scope->reader->err, KILN_BAD_MODEL, "it has no type");
    if (kind != ATTRIBUTE_GRAPH || !message->graph)
        return KILN_OK;
    *attribute = (Attribute){name, kind, 1, .graph = NEW(scope->reader->model->arena, Graph)};
    return read_graph(scope->reader, scope, message->graph, attribute->graph);
}

static Status read_attributes(Scope *scope, const OnnxNode *message, Node *node)
{
    for (size_t i = 0; i < message->n_attributes; i++) {
        Scope *written_in = scope;
        const OnnxAttribute *resolved = resolve_attribute(&written_in, message->attributes[i]);
        Attribute attribute = {message->attributes[i]->name};
        if (resolved)
            TRY(add_context(scope->reader->err, read_attribute(written_in, resolved, &attribute), "attribute %s",
                            attribute.name));
        if (attribute.kind)
            node_set_attribute(scope->reader->model, node, attribute);
    }
    return KILN_OK;
}

/* ---- Nodes ---- */

static void make_initializer(Scope *scope, Value *value, const Tensor *tensor)
{
    Arena *arena = scope->reader->model->arena;
    value->constant = arena_copy(arena, tensor, sizeof *tensor);
    value->type = tensor->type;
    value->declared = (DeclaredShape){.has_rank = true, .shape = tensor->shape};
    PUSH(arena, scope->graph->initializers, value);
}

static Status read_constant(Scope *scope, const OnnxNode *message, const Node *node)
{
    Value *output = message->n_outputs == 1 ? own_value(scope, message->outputs[0]) : NULL;
    if (!output || node->attributes.count != 1)
        return fail(scope->reader->err, KILN_BAD_MODEL, "a constant must have one output and one value");
    const Attribute *value = &node->attributes.items[0];
    const bool is_real = value->kind == ATTRIBUTE_FLOAT || value->kind == ATTRIBUTE_FLOATS;
    const bool is_list = value->kind == ATTRIBUTE_FLOATS || value->kind == ATTRIBUTE_INTS;
    if (!value->tensor && !is_real && !is_list && value->kind != ATTRIBUTE_INT)
        return fail(scope->reader->err, KILN_UNSUPPORTED, "it holds strings, which kiln does not support");
    Tensor listed = {is_real ? KILN_F32 : KILN_I64, is_list ? SHAPE(value->count) : (Shape){0}};
    if (!value->tensor)
        listed.data = arena_copy(scope->reader->model->arena, is_real ? (void *)value->floats : (void *)value->ints,
                                 tensor_bytes(&listed));
    make_initializer(scope, output, value->tensor ? value->tensor : &listed);
    return KILN_OK;
}

/* Names every output before any node is read, so that outer values keep their names and order does not matter. */
static Status read_nodes(Scope *scope, OnnxNode *const *messages, size_t count)
{
    PendingNode *pending = NEW_ARRAY(scope->reader->model->arena, PendingNode, count);
    for (size_t i = 0; i < count; i++) {
        pending[i].message = messages[i];
        for (size_t j = 0; j < messages[i]->n_outputs; j++)
            if (*messages[i]->outputs[j])
                TRY(bind(scope, messages[i]->outputs[j], new_value(scope, messages[i]->outputs[j]), &pending[i]));
    }
    for (size_t i = 0; i < count; i++)
        TRY(read_node(scope, &pending[i]));
    return KILN_OK;
}

static const OnnxFunction *find_function(const OnnxModel *model, const OnnxNode *call)
{
    for (size_t i = 0; i < model->n_functions; i++) {
        const OnnxFunction *function = model->functions[i];
        if (!strcmp(function->name, call->op_type) && !strcmp(function->domain, call->domain) &&
            !strcmp(function->overload, call->overload))
            return function;
    }
    return NULL;
}

static Status inline_function(Scope *caller, const OnnxNode *call, const Node *node, const OnnxFunction *function)
{
    Model *model = caller->reader->model;
    for (const Scope *at = caller; at->call; at = at->caller)
        if (at->function == function)
            return fail(caller->reader->err, KILN_BAD_MODEL, "the function calls itself");
    if (call->n_inputs > function->n_inputs || call->n_outputs > function->n_outputs)
        return fail(caller->reader->err, KILN_BAD_MODEL, "it has more inputs or outputs than its function");
    Scope scope = {caller->reader,       caller->graph, .prefix = arena_format(model->arena, "%s/", node->name),
                   .function = function, .call = call,  .caller = caller};
    for (size_t i = 0; i < function->n_inputs; i++)
        TRY(bind(&scope, function->inputs[i], node_input(node, (int)i), NULL));
    TRY(read_nodes(&scope, function->nodes, function->n_nodes));
    for (size_t i = 0; i < call->n_outputs; i++) {
        Value *result, *output = own_value(caller, call->outputs[i]);
        TRY(look_up(&scope, function->outputs[i], &result));
        if (!output)
            continue;
        Node *identity = graph_add_node(model, caller->graph, NULL, "Identity", output->name);
        node_add_input(model, identity, result);
        node_add_output(model, identity, output);
    }
    return KILN_OK;
}

static bool is_standard(const char *domain)
{
    return !*domain || !strcmp(domain, "ai.onnx");
}

static Status fill_node(Scope *scope, const OnnxNode *message, Node *node)
{
    Model *model = scope->reader->model;
    for (size_t i = 0; i < message->n_inputs; i++) {
        Value *input;
        TRY(look_up(scope, message->inputs[i], &input));
        node_add_input(model, node, input);
    }
    const OnnxFunction *function = find_function(scope->reader->message, message);
    if (function)
        return inline_function(scope, message, node, function);
    TRY(read_attributes(scope, message, node));
    if (!scope->reader->is_stored_engine)
        TRY(onnx_check_attributes(node, model->opset, scope->reader->err));
    if (node_is(node, "Constant"))
        return read_constant(scope, message, node);
    for (size_t i = 0; i < message->n_outputs; i++)
        node_add_output(model, node, own_value(scope, message->outputs[i]));
    for (size_t i = 0; i < message->n_metadata; i++)
        PUSH(model->arena, node->metadata, (Property){message->metadata[i]->key, message->metadata[i]->value});
    graph_insert_node(scope->graph, NULL, node);
    return KILN_OK;
}

static Status read_node(Scope *scope, PendingNode *pending)
{
    Reader *reader = scope->reader;
    const OnnxNode *message = pending->message;
    if (pending->progress != NOT_READ)
        return KILN_OK;
    if (++reader->node_count > reader->store.bounds.nodes)
        return fail(reader->err, KILN_UNSUPPORTED, "the model has more than %d nodes; --max-nodes allows more",
                    reader->store.bounds.nodes);
    if (++reader->waiting_nodes > MAX_WAITING_NODES)
        return fail(reader->err, KILN_BAD_MODEL, "its nodes are far out of order; sort them topologically");
    const char *name = *message->name ? message->name : message->op_type;
    if (!*message->name && message->n_outputs && *message->outputs[0])
        name = message->outputs[0];
    Node *node = NEW(reader->model->arena, Node);
    name = arena_format(reader->model->arena, "%s%s", scope->prefix, name);
    *node = (Node){model_claim_name(reader->model, NAME_OF_NODE, name), message->op_type,
                   is_standard(message->domain) ? "" : message->domain, .source = message};
    pending->progress = BEING_READ;
    TRY(add_node_context(reader->err, fill_node(scope, message, node), node));
    pending->progress = READ;
    reader->waiting_nodes--;
    return KILN_OK;
}

/* ---- Graphs ---- */

static Status declare(const Reader *reader, Value *value, const OnnxValue *message)
{
    const OnnxTensorType *type = message->type ? message->type->tensor : NULL;
    if (!value || value->constant)
        return KILN_OK;
    value->source = message;
    if (type && type->element_type)
        value->type = type->element_type;
    if (!type || !type->shape)
        return KILN_OK;
    if (type->shape->n_extents > (size_t)reader->store.bounds.rank)
        return fail(reader->err, KILN_UNSUPPORTED, "\"%s\" has rank %zu, and --max-rank is %d", value->name,
                    type->shape->n_extents, reader->store.bounds.rank);
    value->declared = (DeclaredShape){.has_rank = true, .shape.rank = (int64_t)type->shape->n_extents};
    for (size_t axis = 0; axis < type->shape->n_extents; axis++) {
        const OnnxExtent *extent = type->shape->extents[axis];
        value->declared.shape.dims[axis] = extent->has_fixed && extent->fixed >= 0 ? extent->fixed : -1;
        value->declared.symbols[axis] = extent->symbol && *extent->symbol ? extent->symbol : NULL;
    }
    return KILN_OK;
}

static Status read_initializers(Scope *scope, const OnnxGraph *message)
{
    Reader *reader = scope->reader;
    for (size_t i = 0; i < message->n_initializers + message->n_sparse_initializers; i++) {
        const OnnxSparseTensor *sparse =
            i < message->n_initializers ? NULL : message->sparse_initializers[i - message->n_initializers];
        const OnnxTensor *stored = sparse ? sparse->values : message->initializers[i];
        const char *name = stored ? stored->name : "";
        Tensor tensor;
        const bool is_small = !sparse && stored && is_small_float(stored->element_type);
        Status status;
        if (sparse)
            status = sparse_tensor_read(&reader->store, sparse, &tensor, reader->err);
        else if (is_small)
            status = small_floats_read(&reader->store, stored, &tensor, reader->err);
        else
            status = tensor_read(&reader->store, stored, &tensor, reader->err);
        TRY(add_context(reader->err, status, "initializer \"%s\"", name));
        Value *value = new_value(scope, name);
        make_initializer(scope, value, &tensor);
        if (is_small)
            PUSH(reader->model->arena, reader->small_floats, value);
        TRY(bind(scope, name, value, NULL));
    }
    return KILN_OK;
}

/* An initializer that is listed as an input. A value for it may have any shape that the input allows. */
static Status make_optional(Reader *reader, Graph *graph, Value *input, const OnnxValue *message)
{
    Value listed = {input->name};
    TRY(declare(reader, &listed, message));
    if (listed.declared.has_rank && declared_shape_accepts(&listed.declared, &input->constant->shape))
        input->declared = listed.declared;
    input->source = message;
    input->default_value = input->constant;
    PUSH(reader->model->arena, graph->optional_inputs, input);
    return KILN_OK;
}

static Status read_graph(Reader *reader, Scope *outer, const OnnxGraph *message, Graph *graph)
{
    Scope scope = outer ? *outer : (Scope){reader, .prefix = ""};
    scope.graph = graph;
    scope.definitions = (Table){0};
    scope.outer = outer;
    graph->name = message->name;
    graph->source = message;
    TRY(read_initializers(&scope, message));
    for (size_t i = 0; i < message->n_inputs; i++) {
        Value *input = own_value(&scope, message->inputs[i]->name);
        if (input && input->constant) {
            if (!outer && !input->default_value && !values_contain(&reader->small_floats, input))
                TRY(make_optional(reader, graph, input, message->inputs[i]));
            continue;
        }
        input = new_value(&scope, message->inputs[i]->name);
        TRY(bind(&scope, message->inputs[i]->name, input, NULL));
        TRY(declare(reader, input, message->inputs[i]));
        PUSH(reader->model->arena, graph->inputs, input);
    }
    TRY(read_nodes(&scope, message->nodes, message->n_nodes));
    for (size_t i = 0; i < message->n_values; i++) {
        Value *value = own_value(&scope, message->values[i]->name);
        TRY(declare(reader, value && value->producer ? value : NULL, message->values[i]));
    }
    for (size_t i = 0; i < message->n_outputs; i++) {
        Value *output;
        TRY(add_context(reader->err, look_up(&scope, message->outputs[i]->name, &output), "the graph's outputs"));
        if (!output)
            return fail(reader->err, KILN_BAD_MODEL, "an output of the graph has no name");
        if (output->producer && own_value(&scope, message->outputs[i]->name))
            TRY(declare(reader, output, message->outputs[i]));
        PUSH(reader->model->arena, graph->outputs, output);
    }
    return KILN_OK;
}

/* ---- Models ---- */

static int64_t standard_opset(OnnxOpset *const *opsets, size_t count, int64_t fallback)
{
    for (size_t i = 0; i < count; i++)
        if (is_standard(opsets[i]->domain))
            return opsets[i]->version;
    return fallback;
}

static Status read_opset(const OnnxModel *message, int *opset, Error *err)
{
    int64_t version = ONNX_NEWEST_OPSET;
    for (size_t i = 0; i < message->n_functions; i++)
        version = standard_opset(message->functions[i]->opsets, message->functions[i]->n_opsets, version);
    version = standard_opset(message->opsets, message->n_opsets, message->n_opsets ? version : 0);
    if (version < 1 || version > ONNX_NEWEST_OPSET)
        return fail(err, KILN_UNSUPPORTED, "it has opset %" PRId64 "; export it at one from 7 to %d", version,
                    ONNX_NEWEST_OPSET);
    *opset = (int)version;
    return KILN_OK;
}

static Status read_model(TensorStore store, const char *name, bool is_stored_engine, Model **model, Error *err)
{
    Reader reader = {model_create(store.arena, 0), .store = store, .is_stored_engine = is_stored_engine, .err = err};
    *model = reader.model;
    reader.model->path = arena_string(store.arena, name);
    reader.model->bounds = store.bounds;
    TRY(wire_unpack(store.arena, store.message, store.bounds.nesting, &reader.message, err));
    reader.model->source = reader.message;
    TRY(read_opset(reader.message, &reader.model->opset, err));
    TRY(read_graph(&reader, NULL, reader.message->graph, reader.model->graph));
    reader.model->data_files = reader.store.files;
    TRY(model_verify(reader.model, err));
    TRY(check_small_floats(reader.model, &reader.small_floats, err));
    TRY(read_frozen_inputs(reader.model, reader.message, err));
    if (reader.model->opset == 8) /* whose Scan could not even be typed like the others */
        TRY(onnx_upgrade(reader.model, 9, err));
    return adopt_vendor_operators(reader.model, err);
}

Status onnx_read(Arena *arena, const ModelFile *file, Model **model, Error *err)
{
    const TensorStore store = {arena, file->contents, file->bounds, file->is_on_disk ? file->name : NULL,
                               .copies_files = file->is_copy};
    const Status status = add_context(err, read_model(store, file->name, false, model, err), "%s", file->name);
    file_drop_pages(file->contents);
    return explain_wrong_file(err, status, file->name, file->contents);
}

Status onnx_join(Arena *arena, const ModelFile *file, Bytes message, Bytes weights, Model **model, Error *err)
{
    const TensorStore store = {arena, message, file->bounds, .external = weights};
    return add_context(err, read_model(store, file->name, true, model, err), "%s", file->name);
}
