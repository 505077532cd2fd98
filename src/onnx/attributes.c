#include "onnx/attributes.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

typedef struct AttributeSchema {
    const char *name;
    AttributeKind kind;
    int first_opset, last_opset;
} AttributeSchema;

typedef struct OperatorSchema {
    const char *name;
    int first_opset;
    const AttributeSchema *attributes; /* up to one with no name */
} OperatorSchema;

/* The reader makes a sparse tensor dense, and a type two integers. */
enum { ATTRIBUTE_SPARSE_TENSOR = ATTRIBUTE_TENSOR, ATTRIBUTE_TYPE_PROTO = ATTRIBUTE_INTS, NOW = INT_MAX };

#define HAS(name, kind, first, last) {#name, (AttributeKind)ATTRIBUTE_##kind, first, last},
#define OPERATOR(name, first, ...) {#name, first, (const AttributeSchema[]){__VA_ARGS__{0}}},
static const OperatorSchema SCHEMAS[] = {
#include "onnx/attribute_table.inc"
};

static const char *const KIND_NAMES[] = {[ATTRIBUTE_FLOAT] = "a float",
                                         [ATTRIBUTE_INT] = "an integer",
                                         [ATTRIBUTE_STRING] = "a string",
                                         [ATTRIBUTE_TENSOR] = "a tensor",
                                         [ATTRIBUTE_GRAPH] = "a graph",
                                         [ATTRIBUTE_FLOATS] = "a list of floats",
                                         [ATTRIBUTE_INTS] = "a list of integers",
                                         [ATTRIBUTE_STRINGS] = "a list of strings",
                                         [0] = "a type"};

static int compare_names(const void *name, const void *schema)
{
    return strcmp(name, ((const OperatorSchema *)schema)->name);
}

static Status check_attribute(const OperatorSchema *op, const Attribute *attribute, int opset, Error *err)
{
    const AttributeSchema *elsewhere = NULL;
    for (const AttributeSchema *schema = op->attributes; schema->name; schema++) {
        if (strcmp(schema->name, attribute->name) != 0)
            continue;
        if (opset < schema->first_opset || opset > schema->last_opset)
            elsewhere = schema;
        else if (schema->kind == attribute->kind)
            return KILN_OK;
        else
            return fail(err, KILN_BAD_MODEL, "the attribute %s must be %s, but is %s", attribute->name,
                        KIND_NAMES[schema->kind], KIND_NAMES[attribute->kind]);
    }
    if (!elsewhere)
        return fail(err, KILN_BAD_MODEL, "the operator has no attribute %s", attribute->name);
    const bool is_newer = opset < elsewhere->first_opset;
    return fail(err, KILN_BAD_MODEL,
                "the operator has the attribute %s only %s opset %d; export the model again, or convert it with "
                "onnx.version_converter",
                attribute->name, is_newer ? "from" : "up to",
                is_newer ? elsewhere->first_opset : elsewhere->last_opset);
}

Status onnx_check_attributes(const Node *node, int opset, Error *err)
{
    const OperatorSchema *op = bsearch(node->op_type, SCHEMAS, COUNT_OF(SCHEMAS), sizeof *SCHEMAS, compare_names);
    if (!op || *node->domain)
        return KILN_OK;
    /* ONNX Runtime had some operators, such as LayerNormalization, before the standard did. */
    const int version = opset > op->first_opset ? opset : op->first_opset;
    for (const Attribute *attribute = node->attributes.items;
         attribute < node->attributes.items + node->attributes.count; attribute++) {
        const bool is_private = !strncmp(attribute->name, "__", 2); /* ONNX leaves such names to tools */
        if (!is_private)
            TRY(add_context(err, check_attribute(op, attribute, version, err), "at opset %d", opset));
    }
    return KILN_OK;
}
