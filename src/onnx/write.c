/* From a Model to messages. Each starts as a copy of the one that was read, which keeps the fields kiln ignores. */
#include <inttypes.h>
#include <string.h>

#include "graph/rewrite.h"
#include "onnx/frozen_inputs.h"
#include "onnx/onnx.h"
#include "onnx/small_floats.h"
#include "onnx/tensors.h"

typedef struct ModelWriter {
    Arena *arena;
    const char *location; /* if set, large tensors are external */
    SplitModel *split;
    bool packs_fp4; /* for kiln to read: other tools would need opset 23 */
} ModelWriter;

typedef VEC(OnnxValue *) ValueMessages;

static void *start_message(Arena *arena, const ProtobufCMessageDescriptor *type, const void *source)
{
    if (source)
        return arena_copy(arena, source, type->sizeof_message);
    void *message = arena_alloc(arena, 1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

static OnnxProperty *write_property(Arena *arena, const char *key, const char *value)
{
    OnnxProperty *message = start_message(arena, &onnx_property__descriptor, NULL);
    message->key = (char *)key;
    message->value = (char *)value;
    return message;
}

static void place_outside(ModelWriter *writer, OnnxTensor *message, Bytes raw, bool is_mapped)
{
    Arena *arena = writer->arena;
    const uint64_t offset = round_up((int64_t)writer->split->weights_size, ONNX_WEIGHT_ALIGNMENT);
    PUSH(arena, writer->split->weights, (PlacedWeight){raw, is_mapped, offset});
    writer->split->weights_size = offset + raw.size;
    OnnxProperty *place[] = {write_property(arena, "location", writer->location),
                             write_property(arena, "offset", arena_format(arena, "%" PRIu64, offset)),
                             write_property(arena, "length", arena_format(arena, "%zu", raw.size))};
    message->external = arena_copy(arena, place, sizeof place);
    message->n_external = COUNT_OF(place);
    message->has_is_external = message->is_external = 1;
}

static OnnxTensor *write_tensor(ModelWriter *writer, const char *name, const Tensor *tensor)
{
    enum { WORTH_PLACING_OUTSIDE = 1024 };
    OnnxTensor *message = start_message(writer->arena, &onnx_tensor__descriptor, NULL);
    message->name = (char *)name;
    message->dims = (int64_t *)tensor->shape.dims;
    message->n_dims = tensor->shape.rank;
    message->has_element_type = true;
    const bool is_fp4 = writer->packs_fp4 && tensor->holds_fp4;
    message->element_type = is_fp4 ? FLOAT4E2M1 : tensor->type;
    const Bytes raw = is_fp4 ? fp4_raw(writer->arena, tensor) : tensor_raw(writer->arena, tensor);
    message->has_raw = !writer->location || raw.size < WORTH_PLACING_OUTSIDE;
    if (message->has_raw)
        message->raw = (ProtobufCBinaryData){raw.size, (uint8_t *)raw.data};
    else
        place_outside(writer, message, raw, tensor->is_mapped);
    return message;
}

static OnnxShape *write_shape(Arena *arena, const DeclaredShape *declared)
{
    OnnxShape *message = start_message(arena, &onnx_shape__descriptor, NULL);
    message->n_extents = declared->shape.rank;
    message->extents = NEW_ARRAY(arena, OnnxExtent *, message->n_extents);
    for (int axis = 0; axis < declared->shape.rank; axis++) {
        OnnxExtent *extent = message->extents[axis] = start_message(arena, &onnx_extent__descriptor, NULL);
        extent->fixed = declared->shape.dims[axis];
        extent->has_fixed = extent->fixed >= 0;
        extent->symbol = extent->has_fixed ? NULL : (char *)declared->symbols[axis];
    }
    return message;
}

static void write_value(Arena *arena, ValueMessages *list, const Value *value)
{
    OnnxValue *message = start_message(arena, &onnx_value__descriptor, value->source);
    message->name = (char *)value->name;
    message->type = NULL;
    if (value->type) {
        message->type = start_message(arena, &onnx_type__descriptor, NULL);
        OnnxTensorType *type = message->type->tensor = start_message(arena, &onnx_tensor_type__descriptor, NULL);
        type->has_element_type = true;
        type->element_type = value->type;
        type->shape = value->declared.has_rank ? write_shape(arena, &value->declared) : NULL;
    }
    PUSH(arena, *list, message);
}

static OnnxGraph *write_graph(ModelWriter *writer, const Graph *graph);

static OnnxAttribute *write_attribute(ModelWriter *writer, const Attribute *attribute)
{
    OnnxAttribute *message = start_message(writer->arena, &onnx_attribute__descriptor, NULL);
    message->name = (char *)attribute->name;
    message->has_kind = true;
    message->kind = attribute->kind;
    switch (attribute->kind) {
    case ATTRIBUTE_FLOAT:
        message->has_real = true, message->real = attribute->floats[0];
        break;
    case ATTRIBUTE_INT:
        message->has_integer = true, message->integer = attribute->ints[0];
        break;
    case ATTRIBUTE_STRING:
        message->text = (char *)attribute->strings[0];
        break;
    case ATTRIBUTE_TENSOR:
        message->tensor = write_tensor(writer, attribute->name, attribute->tensor);
        break;
    case ATTRIBUTE_GRAPH:
        message->graph = write_graph(writer, attribute->graph);
        break;
    case ATTRIBUTE_FLOATS:
        message->n_reals = attribute->count, message->reals = (float *)attribute->floats;
        break;
    case ATTRIBUTE_INTS:
        message->n_integers = attribute->count, message->integers = (int64_t *)attribute->ints;
        break;
    case ATTRIBUTE_STRINGS:
        message->n_texts = attribute->count, message->texts = (char **)attribute->strings;
        break;
    }
    return message;
}

static char **write_names(Arena *arena, const Values *values, size_t *count)
{
    char **names = NEW_ARRAY(arena, char *, values->count);
    for (int i = 0; i < values->count; i++)
        names[i] = values->items[i] ? (char *)values->items[i]->name : "";
    *count = values->count;
    return names;
}

static OnnxNode *write_node(ModelWriter *writer, const Node *node)
{
    Arena *arena = writer->arena;
    OnnxNode *message = start_message(arena, &onnx_node__descriptor, node->source);
    message->name = (char *)node->name;
    message->op_type = (char *)node->op_type;
    message->domain = (char *)node->domain;
    message->inputs = write_names(arena, &node->inputs, &message->n_inputs);
    message->outputs = write_names(arena, &node->outputs, &message->n_outputs);
    message->attributes = NEW_ARRAY(arena, OnnxAttribute *, message->n_attributes = node->attributes.count);
    for (int i = 0; i < node->attributes.count; i++)
        message->attributes[i] = write_attribute(writer, &node->attributes.items[i]);
    message->metadata = NEW_ARRAY(arena, OnnxProperty *, message->n_metadata = node->metadata.count);
    for (int i = 0; i < node->metadata.count; i++)
        message->metadata[i] = write_property(arena, node->metadata.items[i].key, node->metadata.items[i].value);
    return message;
}

static OnnxValue **write_values(Arena *arena, const Values *values, size_t *count)
{
    ValueMessages list = {0};
    for (int i = 0; i < values->count; i++)
        write_value(arena, &list, values->items[i]);
    *count = list.count;
    return list.items;
}

static OnnxGraph *write_graph(ModelWriter *writer, const Graph *graph)
{
    Arena *arena = writer->arena;
    OnnxGraph *message = start_message(arena, &onnx_graph__descriptor, graph->source);
    message->name = arena_string(arena, graph->name); /* the default itself would not be written */
    Values inputs = {0};
    VEC(OnnxTensor *) stored = {0};
    for (int i = 0; i < graph->inputs.count; i++)
        PUSH(arena, inputs, graph->inputs.items[i]);
    for (int i = 0; i < graph->optional_inputs.count; i++) {
        Value *input = graph->optional_inputs.items[i];
        PUSH(arena, inputs, input);
        PUSH(arena, stored, write_tensor(writer, input->name, input->default_value));
    }
    for (int i = 0; i < graph->initializers.count; i++) {
        const Value *value = graph->initializers.items[i];
        if (!value->default_value)
            PUSH(arena, stored, write_tensor(writer, value->name, value->constant));
    }
    message->inputs = write_values(arena, &inputs, &message->n_inputs);
    message->outputs = write_values(arena, &graph->outputs, &message->n_outputs);
    message->n_sparse_initializers = 0;
    message->initializers = stored.items;
    message->n_initializers = stored.count;

    VEC(OnnxNode *) nodes = {0};
    Values described = {0};
    for (const Node *node = graph->first; node; node = node->next) {
        PUSH(arena, nodes, write_node(writer, node));
        for (int i = 0; i < node->outputs.count; i++) {
            Value *value = node->outputs.items[i];
            if (value && value->source && value->type && !values_contain(&graph->outputs, value))
                PUSH(arena, described, value);
        }
    }
    message->nodes = nodes.items;
    message->n_nodes = nodes.count;
    message->values = write_values(arena, &described, &message->n_values);
    return message;
}

static int64_t lowest_ir_version(int opset)
{
    static const int first_opsets[] = {[5] = 10, 11, 12, 15, 19, 21, 23, 24, 25};
    int version = 4; /* before which initializers had to be inputs too */
    while (version + 1 < COUNT_OF(first_opsets) && first_opsets[version + 1] <= opset)
        version++;
    return version;
}

typedef struct Imports {
    Arena *arena;
    const OnnxModel *source; /* may be null */
    VEC(OnnxOpset *) opsets;
} Imports;

static void import_domain(Imports *imports, const char *domain, int64_t version)
{
    OnnxOpset *opset = start_message(imports->arena, &onnx_opset__descriptor, NULL);
    if (*domain)
        opset->domain = (char *)domain;
    opset->has_version = true;
    opset->version = version;
    PUSH(imports->arena, imports->opsets, opset);
}

/* A plug-in's domain keeps the version that it was read with. */
static Status import_for_node(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Imports *imports = state;
    for (int i = 0; i < imports->opsets.count; i++)
        if (!strcmp(imports->opsets.items[i]->domain, node->domain))
            return KILN_OK;
    int64_t version = 1;
    const size_t imported = imports->source ? imports->source->n_opsets : 0;
    for (size_t i = 0; i < imported; i++)
        if (!strcmp(imports->source->opsets[i]->domain, node->domain))
            version = imports->source->opsets[i]->version;
    import_domain(imports, node->domain, version);
    return KILN_OK;
}

static OnnxModel *write_model(ModelWriter *writer, const Model *model)
{
    OnnxModel *message = start_message(writer->arena, &onnx_model__descriptor, model->source);
    Imports imports = {writer->arena, model->source};
    import_domain(&imports, "", model->opset);
    graph_visit(model->graph, import_for_node, &imports, &(Error){0});
    message->opsets = imports.opsets.items;
    message->n_opsets = imports.opsets.count;
    message->n_functions = 0;
    message->has_ir_version = true;
    message->ir_version = max_i64(message->ir_version, lowest_ir_version(model->opset));
    message->graph = write_graph(writer, model->graph);
    write_frozen_inputs(writer->arena, model, message);
    return message;
}

static Status split_model(ModelWriter *writer, const Model *model, Error *err)
{
    *writer->split = (SplitModel){0};
    const OnnxModel *message = write_model(writer, model);
    const size_t size = onnx_model__get_packed_size(message);
    if (size > INT32_MAX)
        return fail(err, KILN_UNSUPPORTED, "%s: its graph alone takes more than 2 GB", model->path);
    uint8_t *bytes = arena_alloc(writer->arena, size, 1);
    writer->split->message = (Bytes){bytes, onnx_model__pack(message, bytes)};
    return KILN_OK;
}

Status onnx_split(Arena *arena, const Model *model, const char *location, SplitModel *split, Error *err)
{
    return split_model(&(ModelWriter){arena, location, split, .packs_fp4 = true}, model, err);
}

void onnx_emit_weights(const SplitModel *split, ByteSink *sink, void *state)
{
    static const char zeros[ONNX_WEIGHT_ALIGNMENT];
    uint64_t written = 0;
    for (int i = 0; i < split->weights.count; i++) {
        const PlacedWeight *weight = &split->weights.items[i];
        sink(state, zeros, weight->offset - written);
        sink(state, weight->bytes.data, weight->bytes.size);
        if (weight->is_mapped)
            file_drop_pages(weight->bytes);
        written = weight->offset + weight->bytes.size;
    }
}

static void write_to_stream(void *stream, const void *bytes, size_t size)
{
    fwrite(bytes, 1, size, stream);
}

typedef struct StreamBuffer {
    ProtobufCBuffer base;
    FILE *stream;
} StreamBuffer;

static void append_to_stream(ProtobufCBuffer *buffer, size_t size, const uint8_t *bytes)
{
    write_to_stream(((StreamBuffer *)buffer)->stream, bytes, size);
}

static Status write_files(Arena *arena, const Model *model, const char *path, Error *err)
{
    NewFile *file = NULL, *weights = NULL;
    TRY(new_file_open(arena, path, &file, err));
    const char *weights_path = arena_format(arena, "%s.data", path);
    SplitModel split;
    TRY(split_model(&(ModelWriter){arena, basename(weights_path), &split}, model, err));
    if (split.message.size + split.weights_size <= INT32_MAX) {
        StreamBuffer buffer = {{append_to_stream}, file->stream};
        onnx_model__pack_to_buffer(write_model(&(ModelWriter){arena}, model), &buffer.base);
        return new_file_commit(file, err);
    }
    if (!file->target)
        return fail(err, KILN_IO_FAILED, "cannot write %s: a model of over 2 GB is two files, so give a file's name",
                    path);
    TRY(new_file_open(arena, weights_path, &weights, err));
    write_to_stream(file->stream, split.message.data, split.message.size);
    fflush(file->stream);
    onnx_emit_weights(&split, write_to_stream, weights->stream);
    if (!ferror(file->stream))
        TRY(new_file_commit(weights, err));
    return new_file_commit(file, err);
}

Status onnx_write(const Model *model, const char *path, Error *err)
{
    Arena *scratch = arena_create(model->arena);
    const Status status = write_files(scratch, model, path, err);
    arena_destroy(scratch);
    return status;
}
