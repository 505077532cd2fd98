/* Convolutions on Hopper whose weights for a few filters fit in shared memory, in one to three dimensions.
 *
 * A tile is 64 pixels along the axes x and y. The patch under it is loaded once, a slice of channels at a time, and
 * each tap of those axes reads it at another offset. A warpgroup moves its tile along the axis z, a plane at a time.
 * The taps of that axis stand side by side as columns of one product, which adds a plane into all the outputs that it
 * reaches. So the product is wide though the filters are few, and shared memory keeps up with the tensor cores.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), and
 *   TILE_X, TILE_Y             64 by 1, or 8 by 8
 *   PATCH_X, PATCH_Y           the pixels under it
 *   X_TAPS, Y_TAPS, Z_TAPS     with X_DILATION and Y_DILATION
 *   FILTERS                    of a block, which keeps to the same ones
 *   DEPTH                      bytes of a slice: 32, 64 or 128
 *   GROUPS, STAGES             warpgroups, and the slices in the ring that each has to itself
 *   TRIMS                      the planes at the ends of a strip get narrower products
 *   HAS_RESIDUAL               the loaders ask L2 for each tile of args.residual, which the epilogue will read */
#include "own_columns.cuh"
#include "wgmma.cuh"

constexpr int RUNS = FILTERS / SPAN, PLANE_TAPS = X_TAPS * Y_TAPS, SLOT = FILTERS / 2;
constexpr int PATCH_BYTES = PATCH_X * PATCH_Y * DEPTH, TAP_BYTES = FILTERS * DEPTH, STEP = DEPTH / SIZE<In>;

struct alignas(1024) Shared {
    char patches[GROUPS][STAGES][(PATCH_BYTES + 8 * DEPTH - 1) / (8 * DEPTH) * 8 * DEPTH];
    u64 has_weights, full[GROUPS][STAGES], empty[GROUPS][STAGES];
};

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* The weights follow, by slice, tap of the plane, slot and filter. */
DEVICE u32 weights_at(int slice)
{
    return u32(__cvta_generic_to_shared(shared + 1)) + slice * PLANE_TAPS * Z_TAPS * TAP_BYTES;
}

/* ---- Sharing the work ---- */

/* What a block's number says: its filters, and which of the blocks with those filters it is. */
struct Block {
    Index number, column;

    DEVICE Block(const Arguments &args) : number(blockIdx.x)
    {
        column = peel(number, args.column_tiles) * FILTERS;
    }
};

/* The places that one tile takes along z. Turn t reads plane t, and ends output t - (Z_TAPS - 1). In a kernel that goes
 * backward, both count from the far end. */
struct Strip {
    Index first, count, x, y, image;

    DEVICE Strip(const Arguments &args, Index number, Index most)
    {
        first = peel(number, args.z_outputs);
        count = min(most, args.z_outputs.size - first);
        image = mirrored(number, args.mirror);
        x = peel(image, args.x_tiles) * TILE_X;
        y = peel(image, args.y_tiles) * TILE_Y;
    }
    DEVICE Index end() const
    {
        return first + count + Z_TAPS - 1;
    }
    DEVICE bool ends_output(Index turn) const
    {
        return turn >= first + Z_TAPS - 1;
    }
};

DEVICE Index plane_of(const Arguments &args, Index turn)
{
    return mirrored(turn, args.plane_mirror) + args.z_first;
}

DEVICE Index output_of(const Arguments &args, Index turn)
{
    return mirrored(turn - (Z_TAPS - 1), args.output_mirror);
}

/* Planes of padding add nothing. */
DEVICE int slices_of(const Arguments &args, Index turn)
{
    return is_below(plane_of(args, turn), args.planes) ? args.slices : 0;
}

/* Each strip costs a few planes more than it has outputs, so a warpgroup takes its share of the tiles in one piece. */
template <class Visit> DEVICE void visit_strips(const Arguments &args, u32 group, Visit visit)
{
    const Index worker = group * args.peers + Block(args).number;
    if constexpr (Z_TAPS == 1) {
        for (Index number = worker; number < args.tiles; number += GROUPS * args.peers)
            visit(Strip(args, number, 1));
    } else {
        Index number = worker * args.share + min(worker, args.left_over);
        const Index end = number + args.share + (worker < args.left_over);
        while (number < end) {
            const Strip strip(args, number, end - number);
            visit(strip);
            number += strip.count;
        }
    }
}

/* ---- Loading. Each warpgroup has a thread that does it. ---- */

DEVICE void load_weights(const Arguments &args, u32 group)
{
    const int column = Block(args).column, boxes = args.slices * PLANE_TAPS * Z_TAPS;
    barrier_expect(AT(has_weights), (boxes - group + GROUPS - 1) / GROUPS * TAP_BYTES);
#pragma unroll 1
    for (u32 box = group; box < boxes; box += GROUPS) {
        const int z_tap = mirrored(box % Z_TAPS, args.slot_mirror), tap = box / Z_TAPS % PLANE_TAPS;
        load_box(weights_at(0) + box * TAP_BYTES, args.right, AT(has_weights), box / (Z_TAPS * PLANE_TAPS) * STEP,
                 column, z_tap * PLANE_TAPS + tap, 0);
    }
}

DEVICE void load_patches(const Arguments &args, u32 group)
{
    Index filter_group = Block(args).column;
    peel(filter_group, args.group_filters);
    const int first_channel = filter_group * args.channels;
    Ring<STAGES> ring;
    visit_strips(args, group, [&](const Strip &strip) {
#pragma unroll 1
        for (Index turn = strip.first; turn < strip.end(); turn++) {
#pragma unroll 1
            for (int slice = 0; slice < slices_of(args, turn); slice++, ring.next()) {
                const u32 full = AT(full[group][ring.stage]);
                barrier_wait(AT(empty[group][ring.stage]), ring.parity ^ 1);
                barrier_expect(full, PATCH_BYTES);
                PTX("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
                    "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];",
                    "r"(AT(patches[group][ring.stage])), "l"(&args.left), "r"(full), "r"(first_channel + slice * STEP),
                    "r"(int(strip.x + args.x_first)), "r"(int(strip.y + args.y_first)), "r"(int(plane_of(args, turn))),
                    "r"(int(strip.image)));
            }
#if HAS_RESIDUAL
            if (strip.ends_output(turn))
                PTX("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];", "l"(&args.residual),
                    "r"(int(Block(args).column)), "r"(int(strip.x)), "r"(int(strip.y)), "r"(int(output_of(args, turn))),
                    "r"(int(strip.image)));
#endif
        }
    });
}

/* ---- Multiplying ---- */

/* A slot of sums for each output that a plane reaches. The first ends with this plane, and the last begins. */
using Sums = Held<Sum>[Z_TAPS * SLOT];

/* The swizzle follows the address, so a descriptor may start at any pixel. */
DEVICE u64 patch_descriptor(u32 address)
{
    constexpr u64 EIGHT_PIXELS = (TILE_Y > 1 ? PATCH_X : 8) * DEPTH / 16, FIELD = u64(0x3fff) << 32;
    return (descriptor<DEPTH>(address) & ~FIELD) | EIGHT_PIXELS << 32;
}

/* Into the slots from FIRST on. */
template <int FIRST, int COUNT>
DEVICE void add_plane(Held<Sum> (&sums)[COUNT], Ring<STAGES> &ring, int slices, u32 group)
{
    const bool is_first_lane = threadIdx.x % 32 == 0;
    u32 previous = 0;
    pin(sums);
#pragma unroll 1
    for (int slice = 0; slice < slices; slice++, ring.next()) {
        const u64 a = patch_descriptor(AT(patches[group][ring.stage]));
        const u64 b = descriptor<DEPTH>(weights_at(slice) + FIRST * TAP_BYTES);
        barrier_wait(AT(full[group][ring.stage]), ring.parity);
        mma_begin();
        EACH(tap, PLANE_TAPS) {
            const int pixel = tap / X_TAPS * Y_DILATION * PATCH_X + tap % X_TAPS * X_DILATION;
            EACH(k, DEPTH / 32)
                mma_of_width<2 * COUNT>(sums, a + pixel * DEPTH / 16 + 2 * k, b + tap * Z_TAPS * TAP_BYTES / 16 + 2 * k,
                                        1);
        }
        mma_commit();
        mma_wait<1>();
        if (slice && is_first_lane)
            barrier_arrive(previous);
        previous = AT(empty[group][ring.stage]);
    }
    mma_wait<0>();
    pin(sums);
    if (slices && is_first_lane)
        barrier_arrive(previous);
}

/* Through registers of its own, since ptxas cannot overlap products on a part of another's. */
template <int FIRST, int END> DEVICE void add_to_slots(Sums &sums, Ring<STAGES> &ring, int slices, u32 group)
{
    Held<Sum> part[(END - FIRST) * SLOT] = {};
    add_plane<FIRST>(part, ring, slices, group);
    EACH(i, Z_TAPS * SLOT) {
        const bool is_reached = i >= FIRST * SLOT && i < END * SLOT;
        sums[i] = is_reached ? sums[i] + part[i - FIRST * SLOT] : 0;
    }
}

/* The planes at the ends of a strip reach fewer of its outputs. */
DEVICE void multiply(Sums &sums, Ring<STAGES> &ring, int slices, u32 group, Index turns_before, Index turns_after)
{
    if constexpr (TRIMS) {
        if (turns_before == 0)
            return add_to_slots<Z_TAPS - 1, Z_TAPS>(sums, ring, slices, group);
        if (turns_after == 0)
            return add_to_slots<0, 1>(sums, ring, slices, group);
    }
    if constexpr (TRIMS && Z_TAPS == 3) {
        if (turns_before == 1)
            return add_to_slots<1, 3>(sums, ring, slices, group);
        if (turns_after == 1)
            return add_to_slots<0, 2>(sums, ring, slices, group);
    }
    add_plane<0>(sums, ring, slices, group);
}

/* ---- Finishing ---- */

/* A thread's two pixels of a tile. Past an edge they stand for the last pixel, and are not stored. */
struct Pixels {
    Index rows[2];
    bool exist[2];

    DEVICE Pixels(const Arguments &args, const Strip &strip)
    {
        EACH(r, 2) {
            const int place = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r;
            const Index x = strip.x + place % TILE_X, y = strip.y + place / TILE_X;
            exist[r] = x < args.x_outputs && y < args.y_outputs;
            rows[r] =
                strip.image * args.image_rows + min(y, args.y_outputs - 1) * args.y_rows + min(x, args.x_outputs - 1);
        }
    }
};

DEVICE void compute_strips(const Arguments &args, u32 group)
{
    const Index first_column = Block(args).column + threadIdx.x % 4 * RUN;
    float columns[RUNS][TABLE_ROOM][RUN];
    EACH(run, RUNS)
        read_own_columns(args, first_column + SPAN * run, args.columns, columns[run]);
    Ring<STAGES> ring;
    barrier_wait(AT(has_weights), 0);
    visit_strips(args, group, [&](const Strip &strip) {
        const Pixels pixels(args, strip);
        Sums sums = {};
#pragma unroll 1
        for (Index turn = strip.first; turn < strip.end(); turn++) {
            const Index plane_row = output_of(args, max(turn, strip.first + Z_TAPS - 1)) * args.z_rows;
            Fetched fetched[RUNS][2];
            EACH(run, RUNS) {
                const Index column = first_column + SPAN * run;
                EACH(r, 2)
                    fetched[run][r] = fetch(args, plane_row + pixels.rows[r], column < args.columns ? column : 0);
            }
            multiply(sums, ring, slices_of(args, turn), group, turn - strip.first, strip.end() - 1 - turn);
            EACH(run, RUNS) {
                const Index column = first_column + SPAN * run;
                EACH(r, 2) {
                    Held<Sum> results[RUN];
                    take_run<false>(results, sums, run, r);
                    if (strip.ends_output(turn) && pixels.exist[r] && column < args.columns)
                        finish(args, plane_row + pixels.rows[r], column, results, columns[run], fetched[run][r]);
                }
            }
            EACH(i, Z_TAPS * SLOT)
                sums[i] = i + SLOT < Z_TAPS * SLOT ? sums[i + SLOT] : 0;
        }
    });
}

KERNEL __launch_bounds__(128 * (GROUPS + 1), 1) kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    if (threadIdx.x == 0) {
        barrier_init(AT(has_weights), GROUPS);
        EACH(group, GROUPS) {
            EACH(stage, STAGES) {
                barrier_init(AT(full[group][stage]), 1);
                barrier_init(AT(empty[group][stage]), 4);
            }
        }
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        give_up_registers();
        if (warp % 4 < GROUPS && is_elected()) {
            PTX("prefetch.tensormap [%0];", "l"(&args.left));
            load_weights(args, warp % 4);
            await_last_kernel();
            load_patches(args, warp % 4);
        }
    } else {
        take_registers<REGISTERS>();
        await_last_kernel();
        compute_strips(args, warp / 4);
    }
}
