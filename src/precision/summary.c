#include "precision/summary.h"

#include "base/json.h"
#include "graph/rewrite.h"
#include "precision/floats/floats.h"

static void add_under(json_t *reasons, const char *reason, const char *name)
{
    if (!json_object_get(reasons, reason))
        json_object_set_new(reasons, reason, json_array());
    json_array_append_new(json_object_get(reasons, reason), json_name(name));
}

static json_t *describe_drawbacks(const Lowerer *lowerer)
{
    json_t *reasons = json_object();
    if (!lowerer->options->precision || !lowerer->quantizers.count)
        return reasons;
    const Sites *sites = &lowerer->quantizers.items->sites;
    for (int i = 0; i < sites->count; i++)
        if (sites->items[i].channel_axis >= 0 && sites->items[i].drawback)
            add_under(reasons, sites->items[i].drawback, sites->items[i].layer);
    return reasons;
}

typedef struct TypeCounts {
    const Table *rules; /* null if nothing has 16 bits */
    json_t *reasons, *types;
    int products, quantized;
} TypeCounts;

static Status count_node(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    TypeCounts *census = state;
    const char *reason = census->rules ? table_get_name(census->rules, node->name) : NULL;
    if (reason && reason != KEEPS_ITS_TYPE && node_output(node, 0) && dtype_is_float(node_output(node, 0)->type))
        add_under(census->reasons, reason, node->name);
    if (!node_has(node, OP_PRODUCT))
        return KILN_OK;
    const Value *x = node_input(node, 0);
    const bool is_quantized = node->inputs.count > 1 && node_has(x->producer, OP_DEQUANTIZES) &&
                              node_has(node_input(node, 1)->producer, OP_DEQUANTIZES);
    const char *type = dtype_name((is_quantized ? node_input(x->producer, 0) : x)->type);
    census->products++;
    census->quantized += is_quantized;
    json_object_set_new(census->types, type,
                        json_integer(json_integer_value(json_object_get(census->types, type)) + 1));
    return KILN_OK;
}

/* The arithmetic is all in floats then. */
static void describe_weights(const Lowerer *lowerer, const Mix *mix, json_t *report)
{
    int count = 0;
    for (int i = 0; i < lowerer->layers.count; i++)
        count += mix->layers[i] != KILN_NO_TYPE;
    json_object_set_new(report, "precision", json_string(dtype_name(mix->floats)));
    json_object_del(report, "rest");
    json_object_set_new(report, "weights",
                        json_pack("{ss si}", "type", dtype_name(lowerer->options->weights), "layers", count));
}

json_t *describe_lowering(const Lowerer *lowerer, const Mix *first, const Mix *mix)
{
    const DType precision = lowerer->options->precision;
    TypeCounts census = {mix->floats == KILN_F32 ? NULL : &lowerer->rules[mix->floats == KILN_BF16], json_object(),
                         json_object()};
    graph_visit(lowerer->result->model->graph, count_node, &census, &(Error){0});
    Names widened = {0};
    for (int i = 0; i < lowerer->nodes.count; i++)
        if (mix->is_widened[i])
            PUSH(lowerer->arena, widened, lowerer->nodes.items[i]);
    for (int i = 0; i < lowerer->layers.count; i++)
        if (first->layers[i] && !mix->layers[i])
            PUSH(lowerer->arena, widened, lowerer->layers.items[i]);
    json_t *report =
        json_pack("{ss ss* si si so so so so}", "precision", precision ? dtype_name(precision) : "auto", "rest",
                  precision == mix->floats ? NULL : dtype_name(mix->floats), "products", census.products,
                  "quantized_products", census.quantized, "product_types", census.types, "widened",
                  json_names(&widened), "left_in_float", describe_drawbacks(lowerer), "kept_in_fp32", census.reasons);
    if (widened.count && lowerer->first_miss)
        json_object_set_new(report, "before_widening", json_name(lowerer->first_miss));
    if (lowerer->options->weights)
        describe_weights(lowerer, mix, report);
    return report;
}
