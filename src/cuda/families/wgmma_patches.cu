/* Convolutions of few channels on Hopper. All the weights stay in shared memory. The patch of the image under 8 by 8
 * pixels of the result is loaded once, and each tap reads it at another offset. Warpgroups take patches in turn.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), and
 *   PIXEL                    bytes from one pixel to the next: 16, 32, 64 or 128
 *   ROW_STEPS                steps of 32 bytes through a row of taps, which lie side by side
 *   Y_TAPS, Y_STRIDE         along the height
 *   PATCH_PITCH, PATCH_ROWS  a patch's rows: their bytes and their number
 *   HAS_RESIDUAL             the loader asks L2 for each patch of args.residual, which the epilogue will read
 *   HOLDS_TABLES             the tables stay in registers, which leaves shared memory to the tensor cores
 *   GROUPS, STAGES           warpgroups, and patches in the ring; each warpgroup has stages of its own */
#include "wgmma.cuh"

constexpr int RUNS = MMA_N / SPAN, PATCH_BYTES = PATCH_PITCH * PATCH_ROWS, STEP_BYTES = MMA_N * 32;

struct Shared {
    char weights[Y_TAPS * ROW_STEPS][STEP_BYTES];
    char patches[STAGES][(PATCH_BYTES + 1023) / 1024 * 1024];
    float tables[TABLE_ROOM][MMA_N];
    u64 has_weights, full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES % GROUPS == 0);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

struct Patch {
    Index image, x, y;

    DEVICE Patch(const Arguments &args, Index number) : image(mirrored(number, args.mirror))
    {
        x = 8 * peel(image, args.x_patches);
        y = 8 * peel(image, args.y_patches);
    }
};

DEVICE void load_patches(const Arguments &args)
{
    PTX("prefetch.tensormap [%0];", "l"(&args.left));
    barrier_expect(AT(has_weights), sizeof shared->weights);
    for (int i = 0; i < Y_TAPS * ROW_STEPS; i++)
        load_box(AT(weights[i]), args.right, AT(has_weights), i % ROW_STEPS * 32 / SIZE<In>, 0, i / ROW_STEPS, 0);
    await_last_kernel();
    Ring<STAGES> ring;
    for (Index number = blockIdx.x; number < args.patches; number += gridDim.x, ring.next()) {
        const Patch patch(args, number);
        const int x = patch.x + args.x_first, y = patch.y * Y_STRIDE + args.y_first;
        barrier_wait(AT(empty[ring.stage]), ring.parity ^ 1);
        barrier_expect(AT(full[ring.stage]), PATCH_BYTES);
        /* The copy engine is slow with rows of 16 bytes, so those pixels go as one. */
        load_box(AT(patches[ring.stage]), args.left, AT(full[ring.stage]), PIXEL == 16 ? x * 16 / SIZE<In> : 0,
                 PIXEL == 16 ? 0 : x, y, patch.image);
#if HAS_RESIDUAL
        fetch_box(args.residual, 0, patch.x, patch.y, patch.image);
#endif
    }
}

/* The swizzle follows the address, so a descriptor may start at any pixel. Unswizzled, depth steps by 16 bytes. */
DEVICE u64 patch_descriptor(u32 address)
{
    constexpr u64 SWIZZLE = PIXEL == 128 ? 1 : PIXEL == 64 ? 2 : PIXEL == 32 ? 3 : 0;
    return (address & 0x3ffff) >> 4 | u64(1) << 16 | u64(Y_STRIDE * PATCH_PITCH / 16) << 32 | SWIZZLE << 62;
}

DEVICE void share_columns(const Arguments &args)
{
    float own[TABLE_ROOM];
    read_columns(args, min(Index(threadIdx.x), args.columns - 1), own);
    EACH(table, TABLES)
        if (threadIdx.x < MMA_N)
            shared->tables[table][table_place(threadIdx.x)] = own[table];
    PTX("bar.sync 1, %0;", "n"(128 * GROUPS));
}

/* A thread's part of a patch: two pixels, one above the other. */
struct Part {
    const Arguments &args;
    Index image, x, y;

    DEVICE Part(const Arguments &args, const Patch &patch)
        : args(args), image(patch.image), x(patch.x + threadIdx.x % 32 / 4), y(patch.y + threadIdx.x / 32 % 4 * 2)
    {
    }
    DEVICE Index row(int r) const
    {
        return (image * args.height + min(y + r, args.height - 1)) * args.width + min(x, args.width - 1);
    }
    DEVICE Index column(int run) const
    {
        return threadIdx.x % 4 * RUN + SPAN * run;
    }
    DEVICE bool has(int r, int run) const
    {
        return x < args.width && y + r < args.height && column(run) < args.columns;
    }
    DEVICE Fetched fetch_run(int r, int run) const
    {
        return fetch(args, row(r), column(run) < args.columns ? column(run) : 0);
    }
};

DEVICE void multiply(Held<Sum> (&sums)[MMA_N / 2], const Ring<STAGES> &ring)
{
    const u64 a = patch_descriptor(AT(patches[ring.stage])), b = descriptor<32>(AT(weights));
    barrier_wait(AT(full[ring.stage]), ring.parity);
    mma_begin();
    EACH(i, Y_TAPS * ROW_STEPS)
        mma(sums, a + i / ROW_STEPS * PATCH_PITCH / 16 + i % ROW_STEPS * 2, b + i * STEP_BYTES / 16, i);
    mma_commit();
    mma_wait<0>();
    pin(sums);
    if (threadIdx.x % 32 == 0)
        barrier_arrive(AT(empty[ring.stage]));
}

DEVICE void compute_patches(const Arguments &args, u32 group)
{
    float columns[RUNS][TABLE_ROOM][RUN];
    auto read_tables = [&](int run) {
        EACH(table, TABLES)
            read_table(columns[run][table], AT(tables[table]), run);
    };
    EACH(run, HOLDS_TABLES * RUNS)
        read_tables(run);
    Ring<STAGES> ring = {group};
    barrier_wait(AT(has_weights), 0);
    for (Index number = blockIdx.x + group * gridDim.x; number < args.patches;
         number += GROUPS * gridDim.x, ring.skip(GROUPS)) {
        const Part part(args, Patch(args, number));
        Fetched fetched[RUNS][2];
        EACH(run, RUNS)
            EACH(r, 2)
                fetched[run][r] = part.fetch_run(r, run);
        Held<Sum> sums[MMA_N / 2];
        multiply(sums, ring);
        EACH(run, RUNS) {
            if (!HOLDS_TABLES)
                read_tables(run);
            EACH(r, 2) {
                Held<Sum> results[RUN];
                take_run<false>(results, sums, run, r);
                if (part.has(r, run))
                    finish(args, part.row(r), part.column(run), results, columns[run], fetched[run][r]);
            }
        }
    }
}

KERNEL __launch_bounds__(128 * (GROUPS + 1), 1) kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    if (threadIdx.x == 0) {
        barrier_init(AT(has_weights), 1);
        EACH(stage, STAGES) {
            barrier_init(AT(full[stage]), 1);
            barrier_init(AT(empty[stage]), 4);
        }
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        give_up_registers();
        if (warp == 4 * GROUPS && is_elected())
            load_patches(args);
    } else {
        take_registers<REGISTERS>();
        await_last_kernel();
        share_columns(args);
        compute_patches(args, warp / 4);
    }
}
