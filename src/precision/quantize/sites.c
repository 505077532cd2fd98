#include "precision/quantize/sites.h"

#include <string.h>

#include "graph/rewrite.h"
#include "ops/op.h"
#include "precision/floats/floats.h"

typedef struct SiteFinder {
    Model *model;
    UseIndex uses;
    DType type;
    bool *reaches_product; /* by Value.id */
    const Graph *branch;   /* that is being searched; null for the main graph */
    bool is_in_loop;
    Sites sites;
} SiteFinder;

Value *site_value(const Site *site, const Node *node)
{
    return site->input < 0 ? node->outputs.items[0] : node->inputs.items[site->input];
}

bool site_is_unreached(const Site *site)
{
    if (!site->branch || site->channel_axis >= 0)
        return false;
    return site->range ? site->range->lowest == site->range->highest : !site->largest.data;
}

static bool fold_weight(void *state, Model *model, Graph *graph, Node *node, const UseIndex *uses)
{
    (void)state;
    const Tensor *weight = node_is_any(node, " Cast Identity Transpose ") ? node->inputs.items[0]->constant : NULL;
    Value *result = node_output(node, 0);
    if (!weight || !result || weight->shape.rank < 2 || !dtype_is_float(weight->type) ||
        values_contain(&graph->outputs, result))
        return false;
    const Attribute *perm = node_attribute(node, "perm", ATTRIBUTE_INTS);
    if (node_is(node, "Transpose") && (weight->shape.rank != 2 || (perm && perm->count && perm->ints[0] != 1)))
        return false;
    Program *p = program_create(model->arena);
    Prim *folded = prim_cast(p, prim_weight(p, weight, 0), result->type);
    if (node_is(node, "Transpose"))
        folded = prim_move_axis(p, folded, 0, 1);
    value_replace_uses(uses, result, graph_add_initializer(model, graph, result->name, prim_value(p, folded)));
    graph_remove_node(graph, node);
    return true;
}

/* ---- Names ---- */

/* PyTorch's newer exporter lists a node's modules in its metadata, from the outermost to the node itself. */
static const char *path_from_scopes(Arena *arena, const char *scopes)
{
    const char *names[2] = {"", ""};
    const char *open = strchr(scopes, '\'');
    while (open) {
        const char *close = strchr(open + 1, '\'');
        if (!close)
            break;
        names[0] = names[1];
        names[1] = arena_format(arena, "%.*s", (int)(close - open - 1), open + 1);
        open = strchr(close + 1, '\'');
    }
    return names[0];
}

/* The older one names the node "/vit/encoder/layer.0/output/dense/MatMul". */
static const char *module_path(Arena *arena, const Node *node)
{
    for (int i = 0; i < node->metadata.count; i++)
        if (!strcmp(node->metadata.items[i].key, "pkg.torch.onnx.name_scopes"))
            return path_from_scopes(arena, node->metadata.items[i].value);
    char *path = arena_string(arena, node->name + (*node->name == '/')), *last = strrchr(path, '/');
    if (last)
        *last = '\0';
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash, '/'))
        *slash = '.';
    return path;
}

static Site *add_site(SiteFinder *finder, const Node *layer, const char *module_class, const char *role,
                      const Node *node, int input)
{
    Arena *arena = finder->model->arena;
    const char *path = module_path(arena, layer);
    PUSH(arena, finder->sites,
         (Site){arena_format(arena, "%s%s%s_quantizer", path, *path ? "." : "", role), module_class, layer->name, node,
                finder->branch, input, -1, .is_in_loop = finder->is_in_loop});
    return &finder->sites.items[finder->sites.count - 1];
}

/* ---- Layers ---- */

static bool is_dequantized(const Value *value)
{
    return node_has(value->producer, OP_DEQUANTIZES);
}

static const Node *with_bias(const SiteFinder *finder, const Node *product)
{
    const Uses uses = value_uses(&finder->uses, product->outputs.items[0]);
    const Graph *graph = finder->branch ? finder->branch : finder->model->graph;
    const bool has_bias = node_is(product, "MatMul") && uses.count == 1 && uses.items[0].graph == graph &&
                          node_is(uses.items[0].node, "Add") &&
                          node_input(uses.items[0].node, 1 - uses.items[0].index)->constant;
    return has_bias ? uses.items[0].node : product;
}

static const char HEAD[] = "it is a head, whose errors no later layer averages out";
static const char SMALL[] = "it has too few channels to gain speed";

/* Of a layer's weight: where its output channels are. The groups of a transposed convolution share that axis. */
static int output_axis(const Node *layer)
{
    return !node_is(layer, "Conv") && !node_int(layer, "transB", 0);
}

/* A step of the tensor cores is 32 bytes deep, so 16 channels take as long in INT8 as in FP16. A transposed convolution
 * has filters for each phase, which fill a tile even in groups. */
static const char *drawback_of(const SiteFinder *finder, const Node *node, const Shape *weight)
{
    enum { FEW_CHANNELS = 16 };
    const bool is_transposed = node_is(node, "ConvTranspose");
    const int64_t groups = max_i64(1, node_int(node, "group", 1));
    const int64_t depth = weight->dims[!output_axis(node)] / (is_transposed ? groups : 1);
    if (finder->type == KILN_E4M3)
        return node_has(node, OP_CONVOLVES) && depth < FEW_CHANNELS ? SMALL : NULL;
    if (groups > 1 && !is_transposed)
        return "it is a grouped convolution, which gains no speed";
    if (!finder->reaches_product[node->outputs.items[0]->id])
        return HEAD;
    return depth <= FEW_CHANNELS ? SMALL : NULL;
}

/* What a loop carries reaches a product if it does so in the next turn. Says whether any does. */
static bool carry_back(const Node *loop, const Graph *body, bool *reaches)
{
    const int skipped = node_is(loop, "Loop"); /* the number of the turn */
    const int64_t carried =
        min_i64(body->outputs.count, body->inputs.count - skipped - node_int(loop, "num_scan_inputs", 0));
    bool does = false;
    for (int i = 0; i < carried; i++) {
        if (skipped + i < body->inputs.count && reaches[body->inputs.items[skipped + i]->id])
            does = reaches[body->outputs.items[i]->id] = true;
    }
    return does;
}

/* `is_read` says that a product follows the graph's outputs. */
static void find_what_reaches_products(const Graph *graph, bool is_read, bool *reaches)
{
    for (int i = 0; i < graph->outputs.count; i++)
        reaches[graph->outputs.items[i]->id] |= is_read;
    for (const Node *node = graph->last; node; node = node->previous) {
        bool does = node_has(node, OP_PRODUCT);
        for (int i = 0; i < node->outputs.count; i++)
            does |= node->outputs.items[i] && reaches[node->outputs.items[i]->id];
        for (int i = 0; i < node->attributes.count; i++) {
            const Graph *inner = node->attributes.items[i].graph;
            if (!inner)
                continue;
            find_what_reaches_products(inner, does, reaches);
            if (node_has(node, OP_LOOPS) && carry_back(node, inner, reaches))
                find_what_reaches_products(inner, does, reaches);
            for (int j = 0; j < inner->inputs.count; j++)
                does |= reaches[inner->inputs.items[j]->id];
        }
        if (!does)
            continue;
        for (int i = 0; i < node->inputs.count; i++)
            if (node->inputs.items[i])
                reaches[node->inputs.items[i]->id] = true;
    }
}

/* Whoever asks for INT8 wants some, so a model of small layers or of heads alone gets them after all. */
static void forgive_if_nothing_is_left(Sites *sites, const char *drawback)
{
    for (int i = 0; i < sites->count; i++)
        if (sites->items[i].channel_axis >= 0 && !sites->items[i].drawback)
            return;
    for (int i = 0; i < sites->count; i++)
        sites->items[i].drawback = sites->items[i].drawback == drawback ? NULL : sites->items[i].drawback;
}

static bool is_shortcut(const SiteFinder *finder, const Node *conv)
{
    const Uses uses = value_uses(&finder->uses, conv->outputs.items[0]);
    const Node *other = uses.count == 1 && node_is(uses.items[0].node, "Add")
                            ? node_input(uses.items[0].node, !uses.items[0].index)->producer
                            : NULL;
    const Node *later = node_is(other, "Conv") ? conv->next : NULL;
    while (later && later != other)
        later = later->next;
    return later && finder->reaches_product[uses.items[0].node->outputs.items[0]->id];
}

static void add_layer(SiteFinder *finder, const Node *node)
{
    const Tensor *weight = node->inputs.items[1]->constant;
    const bool is_conv = node_has(node, OP_CONVOLVES);
    if (!weight || (is_conv ? weight->shape.rank < 3 : weight->shape.rank != 2) || node->inputs.items[0]->constant ||
        !shape_count(&weight->shape))
        return;
    const char *module_class =
        is_conv ? arena_format(finder->model->arena, "nn.%s%dd", node->op_type, (int)weight->shape.rank - 2)
                : "nn.Linear";
    const char *drawback = drawback_of(finder, node, &weight->shape);
    if (!is_dequantized(node->inputs.items[0]))
        add_site(finder, node, module_class, "input", node, 0)->drawback = drawback;
    Site *site = add_site(finder, node, module_class, "weight", node, 1);
    site->channel_axis = output_axis(node);
    site->drawback = drawback;
    site->biased = with_bias(finder, node);
    add_site(finder, node, module_class, "output", with_bias(finder, node), -1)->is_shortcut =
        is_conv && !drawback && is_shortcut(finder, node);
}

/* ---- Attention ---- */

static bool multiplies_activations(const Node *node)
{
    return node_is(node, "MatMul") && !node->inputs.items[0]->constant && !node->inputs.items[1]->constant;
}

/* A block that is spelled out has its two products among the nodes that its kernel covers. */
typedef struct AttentionBlock {
    const Node *scores, *softmax, *output;
    const char *drawback;
} AttentionBlock;

static void add_attention(SiteFinder *finder, const Node *layer, const AttentionBlock *block)
{
    const Node *scores = block->scores, *output = block->output;
    if (is_dequantized(scores->inputs.items[0]))
        return;
    add_site(finder, layer, "", "q_bmm", scores, 0)->drawback = block->drawback;
    add_site(finder, layer, "", "k_bmm", scores, 1)->drawback = block->drawback;
    add_site(finder, layer, "", "v_bmm", output, output == scores ? 2 : 1)->drawback = block->drawback;
    /* As in ModelOpt, the probabilities are out of reach inside a fused attention call, which a NaN guard betrays. */
    if (output != scores && !node_is(output->inputs.items[0]->producer, "Where")) {
        Site *site = add_site(finder, layer, "", "softmax", output, 0);
        site->is_probability = true;
        site->drawback = block->drawback;
    }
    add_site(finder, layer, "", "bmm2_output", output, -1)->drawback = block->drawback;
}

/* A cache is kept in 16 bits or more. Rows of 8 bits would have to be copied to where they are aligned to 16 bytes. */
static const char *attention_drawback(const Plan *plan, const Kernel *kernel)
{
    const Operand *keys = &kernel->operands[1];
    const BufferKind kind = plan->buffers.items[keys->buffer].kind;
    if ((kind == BUFFER_INPUT || kind == BUFFER_OUTPUT) && from_last(&keys->shape, 1) > from_last(&kernel->space, 1))
        return "it reads a cache, all of which would be quantized again at each step";
    const bool is_aligned =
        from_last(&kernel->operands[0].shape, 0) % 16 == 0 && from_last(&kernel->space, 0) % 16 == 0;
    return is_aligned ? NULL : "its head size is no multiple of 16, so 8 bits gain no speed";
}

/* The compiler's own pass says what is attention, so 8 bits go exactly where the fused kernel can take them. The result
 * goes from the name of each node in a block to that block. */
static Status find_attention(Arena *arena, const Model *model, const EngineOptions *options, Table *blocks, Error *err)
{
    int products = 0;
    for (const Node *node = model->graph->first; node; node = node->next)
        products += multiplies_activations(node) + 2 * node_is(node, "Attention");
    if (products < 2)
        return KILN_OK;
    Arena *scratch = arena_create(arena);
    Engine *engine;
    Outline outline;
    TRY(engine_create(scratch, model, options, &engine, err));
    TRY(engine_outline(scratch, engine, options->shapes.opt, &outline, err));
    for (int i = 0; i < outline.plans.count; i++) {
        const Kernels *kernels = &outline.plans.items[i]->kernels;
        for (const Kernel *kernel = kernels->items; kernel < kernels->items + kernels->count; kernel++) {
            if (kernel->kind != KERNEL_ATTENTION)
                continue;
            AttentionBlock *block = NEW(arena, AttentionBlock);
            block->drawback = attention_drawback(outline.plans.items[i], kernel);
            for (int j = 0; j < kernel->nodes.count; j++)
                table_set_name(arena, blocks, kernel->nodes.items[j], block);
        }
    }
    arena_destroy(scratch);
    for (const Node *node = model->graph->first; node; node = node->next) {
        AttentionBlock *block = table_get_name(blocks, node->name);
        if (block && node_is(node, "Softmax"))
            block->softmax = node;
        if (block && multiplies_activations(node)) {
            block->scores = block->output;
            block->output = node;
        }
    }
    return KILN_OK;
}

static void add_sites(SiteFinder *finder, const Table *blocks, const Node *node)
{
    if (!node_input(node, 0) || !is_convertible(node_input(node, 0)->type) || !node_output(node, 0))
        return;
    if (node_has(node, OP_LAYER))
        add_layer(finder, node);
    if (node_is(node, "LayerNormalization")) {
        add_site(finder, node, "nn.LayerNorm", "input", node, 0);
        add_site(finder, node, "nn.LayerNorm", "output", node, -1);
    }
    const AttentionBlock *block = table_get_name(blocks, node->name);
    if (node_is(node, "Attention") && !node_input(node, 4))
        add_attention(finder, node, &(AttentionBlock){node, node, node, block ? block->drawback : NULL});
    if (block && block->scores && node == (block->softmax ? block->softmax : block->scores))
        add_attention(finder, node, block);
}

static void search_graph(SiteFinder *finder, const Table *blocks, const Graph *graph, bool is_in_loop)
{
    for (const Node *node = graph->first; node; node = node->next) {
        finder->branch = graph == finder->model->graph ? NULL : graph;
        finder->is_in_loop = is_in_loop;
        add_sites(finder, blocks, node);
        for (int i = 0; i < node->attributes.count; i++)
            if (node->attributes.items[i].graph && node_has(node, OP_BRANCHES | OP_LOOPS))
                search_graph(finder, blocks, node->attributes.items[i].graph, is_in_loop || node_has(node, OP_LOOPS));
    }
}

Status find_sites(Model *model, DType quantized, const EngineOptions *options, Sites *sites, Error *err)
{
    model_rewrite(model, fold_weight, NULL);
    SiteFinder finder = {model, model_find_uses(model->arena, model), quantized,
                         NEW_ARRAY(model->arena, bool, model->value_count)};
    find_what_reaches_products(model->graph, false, finder.reaches_product);
    Table blocks = {0};
    TRY(find_attention(model->arena, model, options, &blocks, err));
    search_graph(&finder, &blocks, model->graph, false);
    if (quantized == KILN_I8) {
        forgive_if_nothing_is_left(&finder.sites, SMALL);
        forgive_if_nothing_is_left(&finder.sites, HEAD);
    }
    *sites = finder.sites;
    return KILN_OK;
}
