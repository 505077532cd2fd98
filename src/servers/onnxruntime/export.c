#include "servers/onnxruntime/export.h"

#include <errno.h>
#include <stdio.h>

#include "servers/onnxruntime/message.h"

/* The numbers of the fields in onnx.proto. */
enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8, OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_NAME = 2, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_NAME = 3, NODE_OPERATOR = 4, NODE_ATTRIBUTE = 5, NODE_DOMAIN = 7 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_TENSOR = 5, ATTRIBUTE_GRAPH = 6, ATTRIBUTE_KIND = 20 };
enum { TENSOR_DIMS = 1, TENSOR_TYPE = 2, TENSOR_STRINGS = 6, TENSOR_NAME = 8, TENSOR_RAW = 9 };
enum { TENSOR_EXTERNAL = 13, TENSOR_IS_EXTERNAL = 14, PROPERTY_KEY = 1, PROPERTY_VALUE = 2 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TYPE_ELEMENT = 1, TYPE_SHAPE = 2 };
enum { SHAPE_EXTENT = 1, EXTENT_FIXED = 1 };

/* For each kind of attribute: its number in ONNX, and the field that holds it. */
static const struct {
    int number, field;
} ATTRIBUTE_KINDS[] = {[ORT_OP_ATTR_FLOAT] = {1, 2},
                       [ORT_OP_ATTR_INT] = {2, 3},
                       [ORT_OP_ATTR_STRING] = {3, 4},
                       [ORT_OP_ATTR_TENSOR] = {4, ATTRIBUTE_TENSOR},
                       [ORT_OP_ATTR_GRAPH] = {5, ATTRIBUTE_GRAPH},
                       [ORT_OP_ATTR_FLOATS] = {6, 7},
                       [ORT_OP_ATTR_INTS] = {7, 8},
                       [ORT_OP_ATTR_STRINGS] = {8, 9}};

enum { LEAST_EXTERNAL_BYTES = 1024, WEIGHT_ALIGNMENT = 64 };

typedef struct Export {
    Scratch scratch;
    Message message;
    FILE *weights;
    const char *weights_name;
} Export;

static OrtStatus *put_nested_graph(Export *export, const OrtGraph *graph);

/* ---- Tensors ---- */

static void put_property(Message *message, const char *key, const char *value)
{
    const size_t property = message_open(message, TENSOR_EXTERNAL);
    put_text(message, PROPERTY_KEY, key);
    put_text(message, PROPERTY_VALUE, value);
    message_close(message, property);
}

static void put_external(Export *export, const void *data, size_t size)
{
    char offset[24], length[24];
    while (ftell(export->weights) % WEIGHT_ALIGNMENT > 0 && !ferror(export->weights))
        fputc(0, export->weights);
    snprintf(offset, sizeof offset, "%ld", ftell(export->weights));
    snprintf(length, sizeof length, "%zu", size);
    fwrite(data, 1, size, export->weights);
    put_property(&export->message, "location", export->weights_name);
    put_property(&export->message, "offset", offset);
    put_property(&export->message, "length", length);
    put_integer(&export->message, TENSOR_IS_EXTERNAL, 1);
}

static OrtStatus *put_strings(Export *export, const OrtValue *value, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        size_t size;
        char *text;
        TRY(ort->GetStringTensorElementLength(value, i, &size));
        ALLOCATE(&export->scratch, text, size);
        TRY(ort->GetStringTensorElement(value, size, i, text));
        put_bytes(&export->message, TENSOR_STRINGS, text, size);
    }
    return NULL;
}

static OrtStatus *put_tensor(Export *export, int field, const char *name, const OrtValue *value)
{
    Message *message = &export->message;
    int64_t dims[MOST_AXES];
    kiln_tensor tensor;
    size_t count = 1, size;
    TRY(view_tensor(value, dims, &tensor));
    const size_t start = message_open(message, field);
    for (int axis = 0; axis < tensor.rank; axis++) {
        put_integer(message, TENSOR_DIMS, dims[axis]);
        count *= dims[axis];
    }
    put_integer(message, TENSOR_TYPE, tensor.type);
    put_text(message, TENSOR_NAME, name);
    if ((int)tensor.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
        TRY(put_strings(export, value, count));
    } else {
        TRY(ort->GetTensorSizeInBytes(value, &size));
        if (size >= LEAST_EXTERNAL_BYTES)
            put_external(export, tensor.data, size);
        else
            put_bytes(message, TENSOR_RAW, tensor.data, size);
    }
    message_close(message, start);
    return NULL;
}

static OrtStatus *put_initializer(Export *export, const OrtValueInfo *initializer)
{
    const OrtValue *value = NULL;
    TRY(ort->ValueInfo_GetInitializerValue(initializer, &value));
    if (!value)
        return failure(ORT_FAIL, "ONNX Runtime does not give the initializer \"%s\"", value_name(initializer));
    return put_tensor(export, GRAPH_INITIALIZER, value_name(initializer), value);
}

/* ---- Inputs and outputs ---- */

/* Extents get no names, since ONNX Runtime lets those of one name differ. A scalar looks like a tensor of unknown rank
 * in 1.23, so it gets no shape. */
static OrtStatus *put_shape(Export *export, const OrtTensorTypeAndShapeInfo *type)
{
    Message *message = &export->message;
    size_t rank;
    int64_t *dims;
    TRY(ort->GetDimensionsCount(type, &rank));
    if (!rank)
        return NULL;
    ALLOCATE(&export->scratch, dims, rank);
    TRY(ort->GetDimensions(type, dims, rank));
    const size_t shape = message_open(message, TYPE_SHAPE);
    for (size_t axis = 0; axis < rank; axis++) {
        const size_t extent = message_open(message, SHAPE_EXTENT);
        if (dims[axis] >= 0)
            put_integer(message, EXTENT_FIXED, dims[axis]);
        message_close(message, extent);
    }
    message_close(message, shape);
    return NULL;
}

static OrtStatus *put_port(Export *export, int field, const OrtValueInfo *value, bool declares_shape)
{
    Message *message = &export->message;
    const OrtTensorTypeAndShapeInfo *type = value_tensor_type(value);
    const size_t port = message_open(message, field);
    put_text(message, VALUE_NAME, value_name(value));
    if (type) {
        ONNXTensorElementDataType element;
        TRY(ort->GetTensorElementType(type, &element));
        const size_t outer = message_open(message, VALUE_TYPE), inner = message_open(message, TYPE_TENSOR);
        put_integer(message, TYPE_ELEMENT, element);
        if (declares_shape)
            TRY(put_shape(export, type));
        message_close(message, inner);
        message_close(message, outer);
    }
    message_close(message, port);
    return NULL;
}

/* ---- Nodes ---- */

/* Numbers and strings. ONNX Runtime tells their size by failing, and ends each string of a list with a zero. */
static OrtStatus *put_plain_attribute(Export *export, const OrtOpAttr *attribute, OrtOpAttrType kind)
{
    Message *message = &export->message;
    const int field = ATTRIBUTE_KINDS[kind].field;
    size_t size = 0;
    char *data;
    discard(ort->ReadOpAttr(attribute, kind, NULL, 0, &size));
    ALLOCATE(&export->scratch, data, size + 1);
    if (size)
        TRY(ort->ReadOpAttr(attribute, kind, data, size, &size));
    if (kind == ORT_OP_ATTR_STRING) {
        put_bytes(message, field, data, size);
    } else if (kind == ORT_OP_ATTR_STRINGS) {
        for (const char *text = data; text < data + size; text += strlen(text) + 1)
            put_text(message, field, text);
    } else if (kind == ORT_OP_ATTR_INT || kind == ORT_OP_ATTR_INTS) {
        for (size_t i = 0; i < size / sizeof(int64_t); i++)
            put_integer(message, field, ((const int64_t *)data)[i]);
    } else {
        for (size_t i = 0; i < size / sizeof(float); i++)
            put_float(message, field, ((const float *)data)[i]);
    }
    return NULL;
}

static OrtStatus *put_tensor_attribute(Export *export, const OrtOpAttr *attribute)
{
    OrtValue *value;
    TRY(ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &value));
    OrtStatus *status = put_tensor(export, ATTRIBUTE_TENSOR, "", value);
    ort->ReleaseValue(value);
    return status;
}

static OrtStatus *put_graph_attribute(Export *export, const OrtNode *node, const char *name)
{
    size_t count;
    const OrtGraph **graphs;
    const char **names;
    TRY(ort->Node_GetNumSubgraphs(node, &count));
    ALLOCATE(&export->scratch, graphs, count);
    ALLOCATE(&export->scratch, names, count);
    TRY(ort->Node_GetSubgraphs(node, graphs, count, names));
    for (size_t i = 0; i < count; i++)
        if (!strcmp(names[i], name))
            return put_nested_graph(export, graphs[i]);
    return failure(ORT_FAIL, "ONNX Runtime does not give the graph \"%s\"", name);
}

static OrtStatus *put_attribute(Export *export, const OrtNode *node, const OrtOpAttr *attribute)
{
    const char *name;
    OrtOpAttrType kind;
    TRY(ort->OpAttr_GetName(attribute, &name));
    TRY(ort->OpAttr_GetType(attribute, &kind));
    if (kind == ORT_OP_ATTR_UNDEFINED || kind > ORT_OP_ATTR_TENSOR)
        return failure(ORT_FAIL, "the attribute %s is of a kind that ONNX Runtime does not give", name);
    const size_t start = message_open(&export->message, NODE_ATTRIBUTE);
    put_text(&export->message, ATTRIBUTE_NAME, name);
    put_integer(&export->message, ATTRIBUTE_KIND, ATTRIBUTE_KINDS[kind].number);
    if (kind == ORT_OP_ATTR_GRAPH)
        TRY(put_graph_attribute(export, node, name));
    else if (kind == ORT_OP_ATTR_TENSOR)
        TRY(put_tensor_attribute(export, attribute));
    else
        TRY(put_plain_attribute(export, attribute, kind));
    message_close(&export->message, start);
    return NULL;
}

static OrtStatus *put_node(Export *export, const OrtNode *node)
{
    Message *message = &export->message;
    const char *name, *op_type, *domain;
    Values inputs, outputs;
    struct {
        const OrtOpAttr **items;
        size_t count;
    } attributes;
    TRY(ort->Node_GetName(node, &name));
    TRY(ort->Node_GetOperatorType(node, &op_type));
    TRY(ort->Node_GetDomain(node, &domain));
    READ_LIST(&export->scratch, inputs, node, Node_GetNumInputs, Node_GetInputs);
    READ_LIST(&export->scratch, outputs, node, Node_GetNumOutputs, Node_GetOutputs);
    READ_LIST(&export->scratch, attributes, node, Node_GetNumAttributes, Node_GetAttributes);
    const size_t start = message_open(message, GRAPH_NODE);
    for (size_t i = 0; i < inputs.count; i++)
        put_text(message, NODE_INPUT, value_name(inputs.items[i]));
    for (size_t i = 0; i < outputs.count; i++)
        put_text(message, NODE_OUTPUT, value_name(outputs.items[i]));
    put_text(message, NODE_NAME, name);
    put_text(message, NODE_OPERATOR, op_type);
    put_text(message, NODE_DOMAIN, domain);
    for (size_t i = 0; i < attributes.count; i++)
        TRY(put_attribute(export, node, attributes.items[i]));
    message_close(message, start);
    return NULL;
}

/* ---- Graphs ---- */

static OrtStatus *put_graph(Export *export, int field, const Excerpt *excerpt, const Values *initializers)
{
    const size_t start = message_open(&export->message, field);
    put_text(&export->message, GRAPH_NAME, "graph");
    for (size_t i = 0; i < excerpt->nodes.count; i++)
        TRY(put_node(export, excerpt->nodes.items[i]));
    for (size_t i = 0; i < initializers->count; i++)
        TRY(put_initializer(export, initializers->items[i]));
    for (size_t i = 0; i < excerpt->inputs.count; i++) {
        const bool declares_shape = !excerpt->declares_shape || excerpt->declares_shape[i];
        TRY(put_port(export, GRAPH_INPUT, excerpt->inputs.items[i], declares_shape));
    }
    /* A loop of no turns takes the shapes of its results from its body's. */
    for (size_t i = 0; i < excerpt->outputs.count; i++)
        TRY(put_port(export, GRAPH_OUTPUT, excerpt->outputs.items[i], field == ATTRIBUTE_GRAPH));
    message_close(&export->message, start);
    return NULL;
}

static OrtStatus *put_nested_graph(Export *export, const OrtGraph *graph)
{
    Excerpt whole = {graph};
    Values initializers = {0};
    READ_LIST(&export->scratch, whole.nodes, graph, Graph_GetNumNodes, Graph_GetNodes);
    READ_LIST(&export->scratch, whole.inputs, graph, Graph_GetNumInputs, Graph_GetInputs);
    READ_LIST(&export->scratch, whole.outputs, graph, Graph_GetNumOutputs, Graph_GetOutputs);
    READ_LIST(&export->scratch, initializers, graph, Graph_GetNumInitializers, Graph_GetInitializers);
    values_make_unique(&initializers);
    return put_graph(export, ATTRIBUTE_GRAPH, &whole, &initializers);
}

static bool is_input(const Excerpt *excerpt, const OrtValueInfo *value)
{
    for (size_t i = 0; i < excerpt->inputs.count; i++)
        if (!strcmp(value_name(excerpt->inputs.items[i]), value_name(value)))
            return true;
    return false;
}

static OrtStatus *find_initializers(Scratch *scratch, const Excerpt *excerpt, Values *initializers)
{
    const size_t count = excerpt->nodes.count;
    size_t most = excerpt->outputs.count;
    Values *reads;
    ALLOCATE(scratch, reads, count + 1);
    reads[count] = excerpt->outputs;
    for (size_t i = 0; i < count; i++) {
        TRY(node_reads(scratch, excerpt->nodes.items[i], &reads[i]));
        most += reads[i].count;
    }
    ALLOCATE(scratch, initializers->items, most);
    for (size_t i = 0; i <= count; i++) {
        for (size_t j = 0; j < reads[i].count; j++) {
            const OrtValueInfo *value = reads[i].items[j];
            if (is_constant(value) || (is_default(value) && !is_input(excerpt, value)))
                initializers->items[initializers->count++] = value;
        }
    }
    values_make_unique(initializers);
    return NULL;
}

static OrtStatus *put_model(Export *export, const Excerpt *excerpt)
{
    enum { IR_OF_FREE_INITIALIZERS = 4 }; /* before it, each had to be an input too */
    Message *message = &export->message;
    int64_t ir_version, *versions;
    const char **domains;
    size_t count;
    TRY(ort->Graph_GetOnnxIRVersion(excerpt->graph, &ir_version));
    put_integer(message, MODEL_IR_VERSION, ir_version < IR_OF_FREE_INITIALIZERS ? IR_OF_FREE_INITIALIZERS : ir_version);
    TRY(ort->Graph_GetNumOperatorSets(excerpt->graph, &count));
    ALLOCATE(&export->scratch, domains, count);
    ALLOCATE(&export->scratch, versions, count);
    TRY(ort->Graph_GetOperatorSets(excerpt->graph, domains, versions, count));
    for (size_t i = 0; i < count; i++) {
        const size_t opset = message_open(message, MODEL_OPSET);
        put_text(message, OPSET_DOMAIN, domains[i]);
        put_integer(message, OPSET_VERSION, versions[i]);
        message_close(message, opset);
    }
    Values initializers = {0};
    TRY(find_initializers(&export->scratch, excerpt, &initializers));
    return put_graph(export, MODEL_GRAPH, excerpt, &initializers);
}

/* ---- Files ---- */

static OrtStatus *cannot_write(const char *path)
{
    return failure(ORT_FAIL, "cannot write %s: %s", path, strerror(errno));
}

static bool close_file(FILE *file)
{
    const bool is_whole = !ferror(file);
    return !fclose(file) && is_whole;
}

static OrtStatus *write_files(Export *export, const Excerpt *excerpt, const char *path)
{
    const char *weights_path;
    OBTAIN(weights_path, scratch_format(&export->scratch, "%s" WEIGHTS_SUFFIX, path));
    export->weights_name = strrchr(weights_path, '/') + 1;
    export->weights = fopen(weights_path, "wbe");
    if (!export->weights)
        return cannot_write(weights_path);
    OrtStatus *status = put_model(export, excerpt);
    if (!close_file(export->weights) && !status)
        return cannot_write(weights_path);
    TRY(status);
    if (export->message.has_failed)
        return failure(ORT_FAIL, "out of memory");
    FILE *file = fopen(path, "wbe");
    if (!file)
        return cannot_write(path);
    fwrite(export->message.bytes, 1, export->message.size, file);
    return close_file(file) ? NULL : cannot_write(path);
}

OrtStatus *export_model(const Excerpt *excerpt, const char *path)
{
    Export export = {0};
    OrtStatus *status = write_files(&export, excerpt, path);
    free(export.message.bytes);
    scratch_free(&export.scratch);
    return status;
}
