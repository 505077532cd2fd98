/* Fused attention without tensor cores. It is the fallback, and also suits what would leave their tiles nearly empty.
 */
#include "cuda/emit/attention.h"
#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"

enum { THREADS = 128, TILE_QUERIES = 16, TILE_KEYS = 32 };

static bool is_tiny(const Problem *problem)
{
    if (!is_attention(problem))
        return false;
    const Attention attention = attention_of(problem->kernel);
    return attention.queries <= TILE_QUERIES && attention.keys <= TILE_KEYS;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Attention a = attention_of(problem->kernel);
    const double threads = (double)(a.heads * ceil_div(a.queries, TILE_QUERIES) * THREADS);
    const double instructions = (double)(ceil_div(a.keys, TILE_KEYS) * 12 * (a.depth + a.width));
    const double work =
        overlapped(issue_microseconds(problem, threads, instructions), clocks_in_microseconds(problem, instructions));
    add_tactic(tactics, 0, LAUNCH_MICROSECONDS + overlapped(work, memory_microseconds(problem)), "%dx%d", TILE_QUERIES,
               TILE_KEYS);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const Attention attention = attention_of(draft->kernel);
    const int64_t tiles = ceil_div(attention.queries, TILE_QUERIES),
                  pitch = max_i64(attention.depth, attention.width) | 1;
    draft->template = "plain_attention.cu";
    draft->threads = THREADS;
    draft->shared_bytes = (int)((TILE_QUERIES + TILE_KEYS) * pitch * sizeof(float));
    draft->blocks = attention.heads * tiles;
    add_extent(draft, "query_tiles", tiles);
    write_epilogue(draft, 1, 0);
    add_attention(draft);
}

const Family attention_tiny_family = {"attention-tiny", is_tiny, .offer = offer, .write = write_kernel};
const Family plain_attention_family = {"plain-attention", is_attention, .offer = offer, .write = write_kernel};
