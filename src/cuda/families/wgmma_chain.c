/* Two products in one kernel on Hopper, where the tensor between them would cost more to move than to compute. */
#include <string.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/gemm.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/parts.h"
#include "cuda/emit/tensor_cores.h"

enum { ROWS = 64, SLICE = 64, RUN_BYTES = 16, MOST_TABLES = 4, RESIDUAL_COLUMNS = 256 };
enum { FEWEST_GROUPS = 2, MOST_GROUPS = 3 };

/* In elements: the first product's depth, the width between the two, and the second's width. */
typedef struct Chain {
    int64_t rows, depth, between, columns;
    int size; /* of an element */
} Chain;

static Chain chain_of(const Kernel *kernel)
{
    const Shape *first = &kernel->operands[1].shape, *second = &kernel->operands[2].shape;
    return (Chain){shape_count(&kernel->space) / second->dims[1], first->dims[0], first->dims[1], second->dims[1],
                   dtype_size(kernel->operands[0].type)};
}

/* ---- Shared memory ---- */

static int64_t padded_depth_bytes(const Chain *chain)
{
    return round_up(chain->depth * chain->size, 64);
}

static int64_t padded_columns(const Chain *chain)
{
    return round_up(chain->columns, 32);
}

static int64_t stage_bytes(const Chain *chain)
{
    return SLICE * (padded_depth_bytes(chain) + padded_columns(chain) * chain->size);
}

static int64_t other_bytes(const Chain *chain, int groups)
{
    const int64_t tables = MOST_TABLES * (chain->between + padded_columns(chain)) * (int)sizeof(float);
    return (int64_t)groups * ROWS * padded_depth_bytes(chain) + tables + 1024;
}

/* Zero if there is no room. A ring needs two. */
static int64_t stage_count(const Hardware *hardware, const Chain *chain, int groups)
{
    const int64_t slices = chain->between / SLICE;
    const int64_t fitting = (hardware->shared_bytes - other_bytes(chain, groups)) / stage_bytes(chain);
    if (fitting >= slices)
        return slices;
    return fitting >= 2 ? fitting : 0;
}

/* ---- Which chains pay ---- */

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_CHAIN && may_use_wgmma(problem);
}

/* A warpgroup takes its slices one after another, so the chain is slower than two products unless it saves much. On an
 * H200 it won up to 192 columns where the tensor between is never stored, and up to 64 where it is. */
static bool pays(const Problem *problem, const Chain *chain)
{
    const Kernel *kernel = problem->kernel;
    const Step *handed = &kernel->steps.items[kernel->parts.items[0].step_count - 1];
    const int64_t widest = problem->plan->buffers.items[handed->buffer].count ? 64 : 192;
    return max_i64(chain->depth, chain->columns) <= widest &&
           chain->rows >= (int64_t)FEWEST_GROUPS * ROWS * problem->hardware->multiprocessors;
}

static const char *refuses(const Problem *problem)
{
    enum { WIDEST = 256, DEEPEST_BYTES = 512 };
    const Kernel *kernel = problem->kernel;
    const Chain chain = chain_of(kernel);
    if (type_refusal(problem))
        return type_refusal(problem);
    if (chain.size > 2 || promotes_sums(problem))
        return "it has no form for TF32, or for promoted FP8 sums";
    if (chain.size == 1 && kernel_has_moments(kernel))
        return "its runs of bytes are too long for a folded norm";
    if (chain.between % SLICE || (chain.size == 1 && chain.columns % SLICE))
        return "a width is no multiple of 64";
    if (chain.columns > WIDEST || padded_depth_bytes(&chain) > DEEPEST_BYTES ||
        !stage_count(problem->hardware, &chain, FEWEST_GROUPS))
        return "the products are too large for a multiprocessor";
    if (chain.rows >= INT32_MAX / 2 || !find_tiles(kernel, 0, &(TileSource){0}))
        return "the copy engine cannot read its rows";
    if (!pays(problem, &chain) && !route_is(problem->route, KNOB_JOIN_PRODUCTS, "always"))
        return "the products are quicker apart";
    return NULL;
}

/* ---- Tactics ---- */

static int run_of(const Chain *chain)
{
    return RUN_BYTES / chain->size;
}

/* A thread's sums of both products, its fragments, a run's tables and results, and two slices of what it fetches. */
static int64_t registers_needed(const Chain *chain, const EpilogueNeeds *first)
{
    enum { SLICE_POINTS = SLICE / 2, ADDRESSES = 12 };
    return padded_columns(chain) / 2 + SLICE_POINTS + SLICE_POINTS * (chain->size + 2L * first->fetched_bytes) / 4 +
           (int64_t)run_of(chain) * first->tables + ADDRESSES;
}

static double estimate(const Problem *problem, const Gemm *first, const Gemm *second, int groups)
{
    const Chain chain = chain_of(problem->kernel);
    const int64_t multiprocessors = problem->hardware->multiprocessors;
    const int64_t tiles = ceil_div(ceil_div(chain.rows, ROWS), multiprocessors); /* of a block */
    const double between = (double)(ROWS * chain.between), results = (double)(ROWS * padded_columns(&chain));
    const double products = product_clocks(first, between, (double)stage_bytes(&chain) / SLICE);
    const double epilogues = (epilogue_clocks(first, between) + epilogue_clocks(second, results)) * 1.3;
    const double together = overlapped(products, epilogues), alone = products + 2 * epilogues;
    const double clocks = overlapped((double)tiles * together, (double)ceil_div(tiles, groups) * alone);
    return gemm_microseconds(first, clocks, memory_microseconds(problem));
}

static Gemm part_gemm(Arena *arena, const Problem *problem, int part)
{
    Problem alone = *problem;
    alone.kernel = kernel_part(arena, problem->kernel, part);
    return gemm_of(&alone, MOST_TABLES);
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Chain chain = chain_of(problem->kernel);
    const Gemm first = part_gemm(tactics->arena, problem, 0), second = part_gemm(tactics->arena, problem, 1);
    for (int groups = FEWEST_GROUPS; groups <= MOST_GROUPS; groups++) {
        const bool fits = stage_count(problem->hardware, &chain, groups) &&
                          registers_needed(&chain, &first.epilogue) <= registers_among(groups);
        if (fits || groups == FEWEST_GROUPS)
            add_tactic(tactics, groups, estimate(problem, &first, &second, groups), "%d warpgroups", groups);
    }
}

/* ---- Weights. The second product's follow the first's in one block. ---- */

static Draft begin_product(Arena *arena, const Draft *whole, int part)
{
    Draft copy = *whole;
    copy.arena = arena;
    Draft product = begin_part(&copy, kernel_part(arena, whole->kernel, part));
    product.packing = PACKED_BY_ROW;
    product.run = whole->run;
    return product;
}

/* Four lanes hold a run of four words each, and a fragment takes one word from each lane. So in every 64 bytes of the
 * second product's depth, the words are transposed. */
static Tensor pack_both(Arena *arena, const Draft *draft)
{
    const Draft products[] = {begin_product(arena, draft, 0), begin_product(arena, draft, 1)};
    const Tensor first = pack_weights(arena, &products[0]), second = pack_weights(arena, &products[1]);
    const Tensor both =
        tensor_create(arena, first.type, &SHAPE(shape_count(&first.shape) + shape_count(&second.shape)));
    const Shape words = SHAPE((int64_t)tensor_bytes(&second) / 64, 4, 4);
    copy_strided(mempcpy(both.data, first.data, tensor_bytes(&first)), &(Access){0, {16, 4, 1}}, second.data,
                 &(Access){0, {16, 1, 4}}, &words, 4);
    return both;
}

static void add_weights(Draft *draft, const char *name, const Operand *packed, int64_t offset, int box_bytes,
                        int64_t box_rows)
{
    const int64_t depth = packed->shape.dims[1], pitch = depth * dtype_size(packed->type);
    const TileSource tiles = {
        packed->type, {depth, packed->shape.dims[0], 1, 1}, {pitch, pitch, pitch}, box_bytes, box_rows};
    add_tiles(draft, name, PACKED_WEIGHTS, offset, tiles);
}

/* ---- The kernel ---- */

static void add_fetched_rows(Draft *draft, const Kernel *product, const char *macro, const char *name)
{
    TileSource tiles;
    const Step *load = find_residual(product, 1, &tiles);
    text_format(&draft->constants, "#define %s %d\n", macro, load != NULL);
    if (!load)
        return;
    tiles.box_bytes = RESIDUAL_COLUMNS * dtype_size(load->type);
    tiles.box_rows = ROWS;
    add_tiles(draft, name, load->buffer, load->access.offset, tiles);
}

static void add_operands(Draft *draft, const Chain *chain, const Draft *first, const Draft *second)
{
    const int depth = padded_depth_bytes(chain) % 128 ? 64 : 128;
    const Operand *left = &draft->kernel->operands[0];
    const Operand first_weights = right_operand(first), second_weights = right_operand(second);
    TileSource tiles;
    find_tiles(first->kernel, 0, &tiles);
    tiles.box_bytes = depth;
    tiles.box_rows = ROWS;
    add_tiles(draft, "left", left->buffer, left->access.offset, tiles);
    add_weights(draft, "first_weights", &first_weights, 0, depth, SLICE);
    add_weights(draft, "second_weights", &second_weights, shape_count(&first_weights.shape), SLICE * chain->size,
                padded_columns(chain));
    add_fetched_rows(draft, first->kernel, "FIRST_RESIDUAL", "first_residual");
    add_fetched_rows(draft, second->kernel, "SECOND_RESIDUAL", "second_residual");
    define(draft, "DEPTH", depth);
    define(draft, "STEPS", padded_depth_bytes(chain) / depth);
    define(draft, "RESIDUAL_COLUMNS", RESIDUAL_COLUMNS);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Chain chain = chain_of(draft->kernel);
    const int groups = tactic->setting;
    const int64_t tiles = ceil_div(chain.rows, ROWS), stages = stage_count(draft->hardware, &chain, groups);
    draft->template = "wgmma_chain.cu";
    draft->threads = 128 * (groups + 1);
    draft->blocks = min_i64(tiles, draft->hardware->multiprocessors);
    draft->shared_bytes = (int)(stages * stage_bytes(&chain) + other_bytes(&chain, groups));
    draft->packing = PACKED_BY_FAMILY;
    draft->pack = pack_both;
    draft->run = run_of(&chain);

    Draft first = begin_product(draft->arena, draft, 0), second = begin_product(draft->arena, draft, 1);
    const int64_t fetched = padded_columns(&chain) / 2 * epilogue_needs(second.kernel, MOST_TABLES).fetched_bytes / 4;
    define(draft, "PREFETCHES", padded_columns(&chain) / 2 + fetched + 64 <= registers_among(groups));
    define(draft, "GROUPS", groups);
    define(draft, "REGISTERS", registers_among(groups));
    define(draft, "SHARED_BYTES", draft->shared_bytes);
    define(draft, "STAGES", stages);
    define(draft, "SLICES", chain.between / SLICE);
    define(draft, "WIDTH", padded_columns(&chain));
    define(draft, "ELEMENT_BYTES", chain.size);
    const DType type = draft->kernel->operands[0].type;
    const char *flags = chain.size == 2 ? ", 1, 1, 0" : ", 1, 1";
    text_format(&draft->constants, "#define RS_TAIL \"%s\"\n", type == KILN_I8 ? "" : flags);
    define_mma(draft, type, SLICE);

    add_operands(draft, &chain, &first, &second);
    add_index(draft, "rows", chain.rows);
    add_index(draft, "columns", chain.columns);
    add_index(draft, "tiles", tiles);
    add_mirror(draft, tiles);
    text_format(&draft->constants, "#include \"moments.cuh\"\n"); /* for both namespaces */
    first.hands_on = true;
    write_epilogue_with_rows(&first, draft->run, MOST_TABLES);
    end_part(draft, &first, "first");
    write_epilogue_with_rows(&second, draft->run, MOST_TABLES);
    end_part(draft, &second, "second");
}

const Family wgmma_chain_family = {"wgmma-chain",        applies, refuses, .offer = offer, .write = write_kernel,
                                   .takes_moments = true};
