/* Two products in a row on Hopper, such as an MLP, or the end of one bottleneck and the start of the next. A warpgroup
 * takes 64 rows. It computes the wide tensor between the products a slice of columns at a time, and multiplies each
 * slice on from its registers. So that tensor is never read from memory, and is written only if others need it.
 *
 * The first epilogue returns the run that it made.
 *
 * Generated: the epilogues (see cuda/emit/epilogue.h) in the namespaces `first` and `second`, and
 *   GROUPS        of warps that multiply, and REGISTERS for each of their threads
 *   DEPTH, STEPS  the first product's depth, as that many steps of that many bytes
 *   SLICES        of the tensor between, each MMA_N columns wide
 *   WIDTH         of the second product, rounded up to a multiple of 32
 *   STAGES        slices of both weights that shared memory holds. If those are all, they are loaded once.
 *   RS_TAIL       the flags of a product whose left operand is in registers
 *   PREFETCHES    the second epilogue's tensors are fetched into registers while the last slice is multiplied
 *   FIRST_RESIDUAL, SECOND_RESIDUAL  the loader asks L2 for the rows of a tensor that the epilogue will read */
constexpr int RUN = first::RUN;
using Sum = first::Sum;
#include "wgmma.cuh"

constexpr int ROWS = 64, SLICE = MMA_N, SLICE_BYTES = SLICE * ELEMENT_BYTES, STEP = DEPTH / ELEMENT_BYTES;
constexpr int FIRST_RUNS = SLICE / SPAN, SECOND_RUNS = WIDTH / SPAN;
constexpr bool IS_RESIDENT = STAGES == SLICES;
static_assert(second::RUN == RUN && RUN * ELEMENT_BYTES == 16);

struct Weights {
    char first[STEPS][SLICE * DEPTH], second[WIDTH * SLICE_BYTES];
};

struct Shared {
    char rows[GROUPS][STEPS][ROWS * DEPTH];
    Weights weights[STAGES];
    float first_tables[first::TABLE_ROOM][SLICES * SLICE], second_tables[second::TABLE_ROOM][WIDTH];
    u64 rows_full[GROUPS], rows_empty[GROUPS], weights_full[STAGES], weights_empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* Tiles are dealt to every block's first warpgroup, then to every second one, so a last round is spread evenly. */
DEVICE u32 first_tile(u32 group)
{
    return group * gridDim.x + blockIdx.x;
}

DEVICE Index first_row(const Arguments &args, u32 tile)
{
    return mirrored(tile, args.mirror) * ROWS;
}

/* ---- Loading. One warp brings the weights, and one for each warpgroup brings its rows. ---- */

DEVICE void load_weights(const Arguments &args)
{
    Ring<STAGES> ring;
    for (u32 tile = first_tile(0); tile < args.tiles; tile += GROUPS * gridDim.x) {
#pragma unroll 1
        for (int slice = 0; slice < SLICES; slice++, ring.next()) {
            const u32 full = AT(weights_full[ring.stage]);
            barrier_wait(AT(weights_empty[ring.stage]), ring.parity ^ 1);
            barrier_expect(full, sizeof(Weights));
            EACH(step, STEPS)
                load_box(AT(weights[ring.stage].first[step]), args.first_weights, full, step * STEP, slice * SLICE, 0,
                         0);
            load_box(AT(weights[ring.stage].second), args.second_weights, full, slice * SLICE, 0, 0, 0);
        }
        if (IS_RESIDENT)
            return;
    }
}

DEVICE void load_rows(const Arguments &args, u32 group)
{
    await_last_kernel();
    u32 parity = 1;
    for (u32 tile = first_tile(group); tile < args.tiles; tile += GROUPS * gridDim.x, parity ^= 1) {
        const int row = first_row(args, tile);
        /* The warpgroup is still at its last tile, so these have that long to reach L2. */
        EACH(step, STEPS)
            fetch_box(args.left, step * STEP, row);
#if FIRST_RESIDUAL
        for (int column = 0; column < SLICES * SLICE; column += RESIDUAL_COLUMNS)
            fetch_box(args.first_residual, column, row);
#endif
        barrier_wait(AT(rows_empty[group]), parity);
        barrier_expect(AT(rows_full[group]), sizeof shared->rows[0]);
        EACH(step, STEPS)
            load_box(AT(rows[group][step]), args.left, AT(rows_full[group]), step * STEP, row, 0, 0);
#if SECOND_RESIDUAL
        for (int column = 0; column < WIDTH; column += RESIDUAL_COLUMNS)
            fetch_box(args.second_residual, column, row);
#endif
    }
}

template <int TABLES, int ROOM, int COUNT, class Read>
DEVICE void fill_tables(float (&tables)[ROOM][COUNT], Index columns, Read read)
{
    for (Index column = threadIdx.x; column < COUNT; column += 128 * GROUPS) {
        float values[ROOM];
        read(min(column, columns - 1), values);
        EACH(table, TABLES)
            tables[table][table_place(column)] = values[table];
    }
}

/* ---- Multiplying ---- */

using SliceSums = Held<Sum>[SLICE / 2];
using Sums = Held<Sum>[WIDTH / 2];
/* A slice as a left operand: four registers for each 32 bytes of it. */
using Fragments = u32[SLICE_BYTES / 32][4];

/* Of N columns. With `adds` zero it overwrites the sums. */
template <int N> DEVICE void mma_from_registers(Held<Sum> *d, const u32 (&a)[4], u64 b, u32 adds)
{
#define RS_MMA(n, operands, flag)                                                                            \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n MMA_KIND \
                 " {" NAMES_##n "}, " operands ", p" RS_TAIL "; }"                                           \
                 : SUMS_##n                                                                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds))
    if constexpr (N == 64)
        RS_MMA(64, "{%32, %33, %34, %35}, %36", "%37");
    else
        RS_MMA(32, "{%16, %17, %18, %19}, %20", "%21");
}

DEVICE void start_first(SliceSums &sums, u32 group, u32 stage)
{
    const u64 a = descriptor<DEPTH>(AT(rows[group])), b = descriptor<DEPTH>(AT(weights[stage].first));
    EACH(step, STEPS)
        EACH(k, DEPTH / 32)
            mma(sums, a + step * ROWS * DEPTH / 16 + 2 * k, b + step * SLICE * DEPTH / 16 + 2 * k, step || k);
}

DEVICE void start_second(Sums &sums, const Fragments &fragments, u32 stage, int slice)
{
    const u64 b = descriptor<SLICE_BYTES>(AT(weights[stage].second));
    EACH(k, SLICE_BYTES / 32) {
        EACH(i, (WIDTH + 63) / 64) {
            const u64 columns = b + i * 64 * SLICE_BYTES / 16 + 2 * k;
            if (i < WIDTH / 64)
                mma_from_registers<64>(sums + 32 * i, fragments[k], columns, slice || k);
            else
                mma_from_registers<32>(sums + 32 * i, fragments[k], columns, slice || k);
        }
    }
}

/* ---- Finishing. A thread has two rows. Past the end it repeats the last row, and stores nothing. ---- */

struct Place {
    Index rows[2], column;
    bool has_row[2];
    float first_values[2][first::ROW_ROOM], second_values[2][second::ROW_ROOM]; /* such as a folded norm's factor */

    DEVICE Place(const Arguments &args, u32 tile) : column(threadIdx.x % 4 * RUN)
    {
        EACH(r, 2) {
            const Index row = first_row(args, tile) + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r;
            has_row[r] = row < args.rows;
            rows[r] = min(row, args.rows - 1);
            first::read_rows(args.first, rows[r], first::load_moments(args.first, rows[r]), first_values[r]);
            second::read_rows(args.second, rows[r], second::load_moments(args.second, rows[r]), second_values[r]);
        }
    }
};

struct SliceFetched {
    first::Fetched runs[FIRST_RUNS][2];

    DEVICE SliceFetched(const Arguments &args, const Place &place, int slice)
    {
        EACH(run, FIRST_RUNS)
            EACH(r, 2)
                runs[run][r] = first::fetch(args.first, place.rows[r], slice * SLICE + run * SPAN + place.column);
    }
};

/* A run's four words are those of two fragments. The second weights' depth was packed in that order. */
DEVICE void finish_slice(const Arguments &args, const Place &place, int slice, const SliceSums &sums,
                         const SliceFetched &fetched, Fragments &fragments)
{
    EACH(run, FIRST_RUNS) {
        float columns[first::TABLE_ROOM][RUN];
        EACH(table, first::TABLES)
            read_table(columns[table], AT(first_tables[table][slice * SLICE]), run);
        EACH(r, 2) {
            Held<Sum> results[RUN];
            take_run<false>(results, sums, run, r);
            const auto made = first::finish(
                args.first, place.rows[r], slice * SLICE + run * SPAN + place.column, results, columns,
                with_row<first::ROW_TABLES>(fetched.runs[run][r], place.first_values[r]), place.has_row[r]);
            EACH(word, 4)
                fragments[2 * run + word / 2][word % 2 * 2 + r] = made.words[word];
        }
    }
}

DEVICE second::Fetched fetch_second(const Arguments &args, const Place &place, int run, int r)
{
    const Index column = run * SPAN + place.column;
    return second::fetch(args.second, place.rows[r], column < args.columns ? column : 0);
}

DEVICE void finish_tile(const Arguments &args, const Place &place, Sums &sums)
{
    second::Fetched fetched[SECOND_RUNS][2];
    EACH(run, PREFETCHES * SECOND_RUNS)
        EACH(r, 2)
            fetched[run][r] = fetch_second(args, place, run, r);
    mma_wait<0>();
    pin(sums);
    Moments moments[2] = {};
    EACH(run, SECOND_RUNS) {
        float columns[second::TABLE_ROOM][RUN];
        EACH(table, second::TABLES)
            read_table(columns[table], AT(second_tables[table]), run);
        EACH(r, 2) {
            Held<Sum> results[RUN];
            take_run<false>(results, sums, run, r);
            const Index column = run * SPAN + place.column;
            const bool is_inside = place.has_row[r] && column < args.columns;
            if (is_inside) {
                const auto own = PREFETCHES ? fetched[run][r] : fetch_second(args, place, run, r);
                moments[r].add(second::finish(args.second, place.rows[r], column, results, columns,
                                              with_row<second::ROW_TABLES>(own, place.second_values[r])));
            }
            if ((run + 1) * SPAN % second::MOMENT_SPAN == 0) {
                second::store_moments(args.second, place.rows[r], column, moments[r], is_inside);
                moments[r] = {};
            }
        }
    }
}

/* ---- A warpgroup's tiles ---- */

DEVICE void release(u32 barrier)
{
    if (threadIdx.x % 32 == 0)
        barrier_arrive(barrier);
}

DEVICE void await_weights(const Ring<STAGES> &ring)
{
    barrier_wait(AT(weights_full[ring.stage]), IS_RESIDENT ? 0 : ring.parity);
}

DEVICE void release_weights(u32 stage)
{
    if (!IS_RESIDENT)
        release(AT(weights_empty[stage]));
}

/* One slice's second product runs beside the next one's first. Other warpgroups fill the time of the epilogue. */
DEVICE void compute_tile(const Arguments &args, u32 group, u32 tile, u32 parity, Ring<STAGES> &ring)
{
    const Place place(args, tile);
    SliceFetched ahead(args, place, 0);
    SliceSums slice_sums;
    Sums sums;
    Fragments fragments;
    barrier_wait(AT(rows_full[group]), parity);
    await_weights(ring);
    mma_begin();
    start_first(slice_sums, group, ring.stage);
    mma_commit();
    u32 stage = 0;
    auto finish_first = [&](int slice) {
        const SliceFetched fetched = ahead;
        if (slice + 1 < SLICES)
            ahead = SliceFetched(args, place, slice + 1);
        mma_wait<0>();
        pin(slice_sums);
        if (slice)
            release_weights(stage);
        if (slice + 1 == SLICES)
            release(AT(rows_empty[group]));
        finish_slice(args, place, slice, slice_sums, fetched, fragments);
        stage = ring.stage;
        ring.next();
    };
#pragma unroll 1
    for (int slice = 0; slice + 1 < SLICES; slice++) {
        finish_first(slice);
        await_weights(ring);
        mma_begin();
        start_first(slice_sums, group, ring.stage);
        start_second(sums, fragments, stage, slice);
        mma_commit();
    }
    finish_first(SLICES - 1);
    mma_begin();
    start_second(sums, fragments, stage, SLICES - 1);
    mma_commit();
    finish_tile(args, place, sums);
    release_weights(stage);
}

DEVICE void compute_tiles(const Arguments &args, u32 group)
{
    await_last_kernel();
    fill_tables<first::TABLES>(shared->first_tables, SLICES * SLICE,
                               [&](Index column, auto &values) { first::read_columns(args.first, column, values); });
    fill_tables<second::TABLES>(shared->second_tables, args.columns,
                                [&](Index column, auto &values) { second::read_columns(args.second, column, values); });
    PTX("bar.sync 1, %0;", "n"(128 * GROUPS));
    Ring<STAGES> ring;
    u32 tile = first_tile(group);
    for (u32 parity = 0; tile < args.tiles; tile += GROUPS * gridDim.x, parity ^= 1)
        compute_tile(args, group, tile, parity, ring);
    /* The ring moves only when every warpgroup lets it, also in a last round that has no tile for this one. */
    if (IS_RESIDENT || tile - group * gridDim.x >= args.tiles)
        return;
#pragma unroll 1
    for (int slice = 0; slice < SLICES; slice++, ring.next()) {
        await_weights(ring);
        release_weights(ring.stage);
    }
}

KERNEL __launch_bounds__(128 * (GROUPS + 1), 1) kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    if (threadIdx.x == 0) {
        EACH(group, GROUPS) {
            barrier_init(AT(rows_full[group]), 1);
            barrier_init(AT(rows_empty[group]), 4);
        }
        EACH(stage, STAGES) {
            barrier_init(AT(weights_full[stage]), 1);
            barrier_init(AT(weights_empty[stage]), 4 * GROUPS);
        }
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        give_up_registers();
        const u32 loader = warp % 4;
        if (loader == GROUPS && is_elected())
            load_weights(args);
        else if (loader < GROUPS && is_elected())
            load_rows(args, loader);
    } else {
        take_registers<REGISTERS>();
        compute_tiles(args, warp / 4);
    }
}
