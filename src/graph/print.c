/* A model as text for people, close to ONNX's own text form. */
#include <inttypes.h>

#include "graph/graph.h"

enum { MOST_ELEMENTS_SHOWN = 8, INDENT = 4 };

static void print_declaration(const Value *value, Text *text)
{
    if (value->type != KILN_NO_TYPE)
        text_format(text, ": %s", dtype_name(value->type));
    const DeclaredShape *declared = &value->declared;
    if (value->type == KILN_NO_TYPE || !declared->has_rank)
        return;
    text_format(text, "[");
    for (int axis = 0; axis < declared->shape.rank; axis++) {
        text_format(text, "%s", axis ? ", " : "");
        if (declared->shape.dims[axis] >= 0)
            text_format(text, "%" PRId64, declared->shape.dims[axis]);
        else
            text_format(text, "%s", declared->symbols[axis] ? declared->symbols[axis] : "?");
    }
    text_format(text, "]");
}

static void print_values(const Values *values, bool with_types, Text *text)
{
    for (int i = 0; i < values->count; i++) {
        const Value *value = values->items[i];
        text_format(text, "%s%s", i ? ", " : "", value ? value->name : "-");
        if (value && with_types)
            print_declaration(value, text);
    }
}

static void print_tensor(const Tensor *tensor, Text *text)
{
    const int64_t count = shape_count(&tensor->shape);
    text_format(text, "%s%s {", dtype_name(tensor->type), shape_text(&tensor->shape).chars);
    for (int i = 0; i < min_i64(count, MOST_ELEMENTS_SHOWN); i++) {
        if (dtype_is_float(tensor->type))
            text_format(text, "%s%g", i ? ", " : "", tensor_get(tensor, i));
        else
            text_format(text, "%s%" PRId64, i ? ", " : "", tensor_get_integer(tensor, i));
    }
    text_format(text, "%s}", count > MOST_ELEMENTS_SHOWN ? ", ..." : "");
}

static void print_list(const Attribute *attribute, Text *text)
{
    const bool is_list = attribute->kind >= ATTRIBUTE_FLOATS;
    text_format(text, "%s", is_list ? "[" : "");
    for (int i = 0; i < attribute->count; i++) {
        text_format(text, "%s", i ? ", " : "");
        if (attribute->floats)
            text_format(text, "%g", attribute->floats[i]);
        else if (attribute->ints)
            text_format(text, "%" PRId64, attribute->ints[i]);
        else
            text_format(text, "\"%s\"", attribute->strings[i]);
    }
    text_format(text, "%s", is_list ? "]" : "");
}

static void print_graph(const Graph *graph, int indent, Text *text);

static void print_node(const Node *node, int indent, Text *text)
{
    text_format(text, "%*s[%s] ", indent, "", node->name);
    print_values(&node->outputs, true, text);
    text_format(text, " = %s%s%s(", node->domain, *node->domain ? "." : "", node->op_type);
    print_values(&node->inputs, false, text);
    text_format(text, ")");
    for (int i = 0; i < node->attributes.count; i++) {
        const Attribute *attribute = &node->attributes.items[i];
        text_format(text, " %s=", attribute->name);
        if (attribute->graph)
            print_graph(attribute->graph, indent, text);
        else if (attribute->tensor)
            print_tensor(attribute->tensor, text);
        else
            print_list(attribute, text);
    }
    text_format(text, "\n");
}

static void print_graph(const Graph *graph, int indent, Text *text)
{
    text_format(text, "%s (", graph->name);
    print_values(&graph->inputs, true, text);
    text_format(text, ") => (");
    print_values(&graph->outputs, true, text);
    text_format(text, ") {\n");
    for (int i = 0; i < graph->initializers.count; i++) {
        text_format(text, "%*s%s = ", indent + INDENT, "", graph->initializers.items[i]->name);
        print_tensor(graph->initializers.items[i]->constant, text);
        text_format(text, "\n");
    }
    for (const Node *node = graph->first; node; node = node->next)
        print_node(node, indent + INDENT, text);
    text_format(text, "%*s}", indent, "");
}

void model_print(const Model *model, Text *text)
{
    text_format(text, "opset %d\n", model->opset);
    print_graph(model->graph, 0, text);
    text_format(text, "\n");
}
