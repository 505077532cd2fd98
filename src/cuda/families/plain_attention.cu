/* Fused attention in true FP32, for any type and head size. A warp takes four queries; its lanes take 32 keys for the
 * scores, and then the columns for the sums. Generated as for attention_mma.cu. */

constexpr int THREADS = 128, EACH_WARP = 4, QUERIES = THREADS / 32 * EACH_WARP, KEYS = 32;
constexpr int COLUMNS = (WIDTH + 31) / 32, PITCH = (DEPTH > WIDTH ? DEPTH : WIDTH) | 1;

struct Shared {
    float queries[QUERIES][PITCH], rows[KEYS][PITCH]; /* the rows are keys, and then values */
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ Shared shared[];

template <int ROWS>
DEVICE void load_rows(float (&to)[ROWS][PITCH], const char *from, Index pitch, Index step, Index count, int width)
{
    __syncthreads();
    for (int i = threadIdx.x; i < ROWS * width; i += THREADS)
        to[i / width][i % width] = i / width < count ? load<In>(from + i64(i / width) * pitch, i % width * step) : 0;
    __syncthreads();
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    Index head = blockIdx.x;
    const Index first_query = peel(head, args.query_tiles) * QUERIES;
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * EACH_WARP;
    allow_next_kernel();
    await_last_kernel();
    load_rows(shared->queries, query_row(args, head, first_query), args.query_pitch, args.query_step,
              args.queries - first_query, DEPTH);
    float sums[EACH_WARP][COLUMNS] = {}, totals[EACH_WARP] = {}, highest[EACH_WARP];
    EACH(q, EACH_WARP)
        highest[q] = -INFINITY;
    for (Index first_key = 0; first_key < args.keys; first_key += KEYS) {
        load_rows(shared->rows, key_row(args, head, first_key), args.key_pitch, args.key_step, args.keys - first_key,
                  DEPTH);
        float weights[EACH_WARP] = {};
        for (int d = 0; d < DEPTH; d++)
            EACH(q, EACH_WARP)
                weights[q] += shared->queries[own + q][d] * shared->rows[lane][d];
        EACH(q, EACH_WARP) {
            const Index query = min(first_query + own + q, args.queries - 1), key = first_key + lane;
            const float score = key < args.keys ? masked_score(args, head, query, key, weights[q]) : -INFINITY;
            float high = fmaxf(score, highest[q]);
            EACH(bit, 5)
                high = fmaxf(high, __shfl_xor_sync(~0U, high, 1 << bit));
            const float base = high == -INFINITY ? 0 : high, decay = expf(highest[q] - base);
            highest[q] = high;
            weights[q] = expf(score - base);
            totals[q] = totals[q] * decay + weights[q];
            EACH(c, COLUMNS)
                sums[q][c] *= decay;
        }
        load_rows(shared->rows, value_row(args, head, first_key), args.value_pitch, args.value_step,
                  args.keys - first_key, WIDTH);
        for (int key = 0; key < KEYS; key++) {
            EACH(q, EACH_WARP) {
                const float weight = __shfl_sync(~0U, weights[q], key);
                EACH(c, COLUMNS)
                    sums[q][c] += weight * shared->rows[key][min(32 * c + lane, WIDTH - 1)];
            }
        }
    }
    EACH(q, EACH_WARP) {
        EACH(bit, 5)
            totals[q] += __shfl_xor_sync(~0U, totals[q], 1 << bit);
        EACH(c, COLUMNS) {
            const Index query = first_query + own + q, row = head * args.queries + query, column = 32 * c + lane;
            const float result[] = {is_zero_row(totals[q]) ? 0 : sums[q][c] / totals[q]};
            if (query < args.queries && column < WIDTH)
                finish(args, row, column, result, {}, fetch(args, row, column));
        }
    }
}
