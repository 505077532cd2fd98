/* Depthwise convolutions of stride 1 and 16-bit floats on tensor cores, fed by TMA.
 *
 * One product serves a pair of channels. Its depth is eight neighbouring pixels of a row of the image, its columns are
 * a square of 2 by 2 outputs, and the right operand holds the tap that joins each pixel to each output, or zero. Its 16
 * rows are different squares: four segments of eight outputs across, side by side or in different images. A warp has
 * eight channels, and keeps their weights in registers. A block slides down the image, two rows of outputs at a turn,
 * and adds each row of the image into all the squares that are still open.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), In and IN_NAME (as PTX spells it), X_TAPS, Y_TAPS, and
 *   ACROSS   how many of the four segments lie side by side
 *   PATCH_X  the pixels under those
 *   STAGES   turns in the ring
 *   BLOCKS_TOGETHER  on a multiprocessor, which limits the registers
 * The weights are packed as [taps, channels]. */
#include "fragments.cuh"
#include "own_columns.cuh"
#include "tma.cuh"

constexpr int WARPS = 4, PIXEL_BYTES = 16 * WARPS, IMAGES = 4 / ACROSS, TURN_ROWS = 2;
constexpr int SQUARE_ROWS = Y_TAPS + 1, OPEN = (SQUARE_ROWS + TURN_ROWS - 1) / TURN_ROWS;
constexpr int HALVES = X_TAPS + 1 > 4 ? 2 : 1; /* of the depth, that any tap reaches */
constexpr int PATCH_BYTES = IMAGES * TURN_ROWS * PATCH_X * PIXEL_BYTES;

struct Shared {
    char patches[STAGES][(PATCH_BYTES + 1023) / 1024 * 1024];
    Piece<16> sums[2][4][WARPS][34]; /* by turn, pair of channels, warp and lane; padded against bank conflicts */
    u64 full[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* ---- Sharing the work ---- */

/* Goes through a block's turns. It keeps to the same channels, and takes its share of their rows of squares in one
 * piece. In each strip that this crosses, turn t ends the row t - (OPEN - 1). */
struct Cursor {
    Index channel, number, end, x, image, turn, first_ending, last;

    DEVICE Cursor(const Arguments &args)
    {
        Index peer = blockIdx.x;
        channel = peel(peer, args.channel_tiles) * 8 * WARPS;
        number = peer * args.share;
        end = min(number + args.share, args.all_rows);
        begin_strip(args);
    }
    DEVICE void begin_strip(const Arguments &args)
    {
        image = number;
        turn = peel(image, args.square_rows);
        x = peel(image, args.x_tiles) * 8 * ACROSS;
        image *= IMAGES;
        const Index count = min(end - number, args.square_rows.size - turn);
        first_ending = turn + OPEN - 1;
        last = count ? first_ending + count - 1 : -1;
        number += count;
    }
    DEVICE bool is_done() const
    {
        return last < 0;
    }
    DEVICE void next(const Arguments &args)
    {
        if (++turn > last)
            begin_strip(args);
    }
};

DEVICE void load_patch(const Arguments &args, Cursor &cursor, u32 stage, bool is_loader)
{
    if (cursor.is_done())
        return;
    if (is_loader && is_elected()) {
        barrier_expect(AT(full[stage]), PATCH_BYTES);
        load_box(AT(patches[stage]), args.image, AT(full[stage]), cursor.channel, cursor.x + args.x_first,
                 cursor.turn * TURN_ROWS + args.y_first, cursor.image);
    }
    cursor.next(args);
}

/* ---- Multiplying ---- */

/* By the row under a square, the half of the depth, and the pair of channels. */
using Weights = u32[SQUARE_ROWS][2][4];

/* A lane holds the depth of one pixel, for the column of one output. */
DEVICE void load_weights(const Arguments &args, Weights &weights, Index channel)
{
    const int pixel = threadIdx.x % 4, output = threadIdx.x % 32 / 8;
    EACH(row, SQUARE_ROWS) {
        EACH(half, 2) {
            const int x = pixel + 4 * half - output % 2, y = row - output / 2;
            Run<In, 8> tap = {};
            if (half < HALVES && is_below(x, X_TAPS) && is_below(y, Y_TAPS) && channel < args.channels)
                tap = load_run<In, 8>(args.weights, (y * X_TAPS + x) * args.channels + channel);
            EACH(pair, 4)
                weights[row][half][pair] = tap.words[pair];
        }
    }
}

/* Its column is for one channel of each pair. This waits for the loads, so it comes after the image's have begun. */
DEVICE void keep_own_channel(Weights &weights)
{
    const u32 own = threadIdx.x / 4 % 2 ? 0xffff0000 : 0xffff;
    EACH(row, SQUARE_ROWS)
        EACH(half, HALVES)
            EACH(pair, 4)
                asm volatile("and.b32 %0, %0, %1;" : "+r"(weights[row][half][pair]) : "r"(own));
}

/* The two squares of a lane begin this far across their segment, and four outputs further. */
DEVICE int square_in_segment(int lane)
{
    return lane / 4 % 2 * 2;
}

/* Where a lane's pixels lie in a patch: by row, and as the left operand's four registers. */
struct Offsets {
    u32 of[TURN_ROWS][4];

    DEVICE Offsets()
    {
        const u32 lane = threadIdx.x % 32, segment = lane / 8;
        const u32 x = segment % ACROSS * 8 + square_in_segment(lane) + lane % 4;
        EACH(row, TURN_ROWS) {
            const u32 first = (segment / ACROSS * TURN_ROWS + row) * PATCH_X + x;
            u32 swizzled[2];
            EACH(i, 2) {
                const u32 offset = (first + 4 * i) * PIXEL_BYTES + threadIdx.x / 32 * 16;
                swizzled[i] = offset ^ (offset >> 7) % 4 << 4;
                asm("" : "+r"(swizzled[i])); /* or it would be worked out again at each turn */
            }
            /* The swizzle repeats after eight pixels. */
            EACH(i, 4) {
                const int fours = i % 2 + i / 2;
                of[row][i] = swizzled[fours % 2] + fours / 2 * 8 * PIXEL_BYTES;
            }
        }
    }
};

/* Unlike warp_mma, it may leave the sums in other registers than it found them in. */
DEVICE void multiply(float (&to)[4], const float (&from)[4], const u32 (&a)[4], u32 b0, u32 b1)
{
    if constexpr (HALVES == 1)
        asm("mma.sync.aligned.m16n8k8.row.col.f32." IN_NAME "." IN_NAME
            ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
            : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
            : "r"(a[0]), "r"(a[1]), "r"(b0), "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3]));
    else
        asm("mma.sync.aligned.m16n8k16.row.col.f32." IN_NAME "." IN_NAME
            ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
            : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(from[0]), "f"(from[1]), "f"(from[2]),
              "f"(from[3]));
}

using Sums = float[OPEN][4][4];

/* The first row also moves each open square down a place. */
DEVICE void add_patch(Sums &sums, const Weights &weights, const Offsets &offsets, u32 stage, u32 zero)
{
    float zeros[4] = {};
    EACH(row, TURN_ROWS) {
        Piece<16> pixels[4] = {};
        EACH(i, 2 * HALVES)
            pixels[i] = *(const Piece<16> *)(shared->patches[stage] + offsets.of[row][i]);
        EACH(pair, 4) {
            /* An operand's registers must be neighbours. ptxas would repeat plain moves for each product. */
            const u32 a[] = {pixels[0].words[pair] | zero, pixels[1].words[pair] | zero, pixels[2].words[pair] ^ zero,
                             pixels[3].words[pair] ^ zero};
            EACH(open, OPEN) {
                const int later = OPEN - 1 - open, under = later * TURN_ROWS + row;
                if (under < SQUARE_ROWS)
                    multiply(sums[open][pair],
                             row     ? sums[open][pair]
                             : later ? sums[open + 1][pair]
                                     : zeros,
                             a, weights[under][0][pair], weights[under][1][pair]);
            }
        }
    }
}

/* ---- Finishing. The warps trade their sums, so that neighbouring threads store neighbouring channels. ---- */

DEVICE void share_sums(const float (&sums)[4][4], u32 parity)
{
    EACH(pair, 4) {
        Piece<16> piece;
        EACH(i, 4)
            piece.words[i] = __float_as_uint(sums[pair][i]);
        shared->sums[parity][pair][threadIdx.x / 32][threadIdx.x % 32] = piece;
    }
}

/* A product spreads an infinity or a NaN through its zeros, to outputs whose windows do not hold it. This sums a
 * thread's outputs again, tap by tap. It works in shared memory, two channels at a time, to need few registers. */
DEVICE void sum_plainly(const Arguments &args, Index image, Index y, Index x, Index channel, u32 parity)
{
#pragma unroll 1
    for (int i = 0; i < 8; i++) {
        const int pair = i / 2, square = i % 2;
        float sums[2] = {};
#pragma unroll 1
        for (int tap = 0; tap < Y_TAPS * X_TAPS; tap++) {
            const Index row = y + args.y_first + tap / X_TAPS, column = x + 4 * square + args.x_first + tap % X_TAPS;
            if (!is_below(row, args.height) || !is_below(column, args.width))
                continue;
            const Index at = image * args.image_pitch + row * args.y_pitch + column * args.x_pitch + channel + 2 * pair;
            const auto pixel = load_run<In, 2>(args.pixels, at);
            const auto weight = load_run<In, 2>(args.weights, tap * args.channels + channel + 2 * pair);
            EACH(e, 2)
                sums[e] = fmaf(pixel[e], weight[e], sums[e]);
        }
        EACH(e, 2)
            shared->sums[parity][pair][threadIdx.x % WARPS][threadIdx.x / WARPS].words[2 * square + e] =
                __float_as_uint(sums[e]);
    }
}

/* Both channels of a pair go through the same products, so one that is not finite shows in the other's sum too. */
DEVICE bool are_finite(const Piece<16> (&pieces)[4])
{
    float total = 0;
    EACH(pair, 4)
        EACH(square, 2)
            total += __uint_as_float(pieces[pair].words[2 * square]);
    return fabsf(total) < INFINITY;
}

DEVICE void finish_squares(const Arguments &args, const Cursor &cursor, const float (&columns)[TABLE_ROOM][RUN],
                           u32 parity)
{
    const int warp = threadIdx.x % WARPS, lane = threadIdx.x / WARPS, segment = lane / 8;
    const Index channel = cursor.channel + 8 * warp, image = cursor.image + segment / ACROSS;
    const Index x = cursor.x + segment % ACROSS * 8 + square_in_segment(lane) + lane % 2;
    const Index y = 2 * (cursor.turn - (OPEN - 1)) + lane / 2 % 2;
    if (channel >= args.channels || image >= args.images || y >= args.y_outputs)
        return;
    Piece<16> pieces[4];
    EACH(pair, 4)
        pieces[pair] = shared->sums[parity][pair][warp][lane];
    if (__builtin_expect(!are_finite(pieces), false)) {
        sum_plainly(args, image, y, x, channel, parity);
        EACH(pair, 4)
            pieces[pair] = shared->sums[parity][pair][warp][lane];
    }
    EACH(square, 2) {
        const Index row = (image * args.y_outputs + y) * args.x_outputs + x + 4 * square;
        float results[RUN];
        EACH(e, RUN)
            results[e] = __uint_as_float(pieces[e / 2].words[2 * square + e % 2]);
        if (x + 4 * square < args.x_outputs)
            finish(args, row, channel, results, columns, fetch(args, row, channel));
    }
}

KERNEL __launch_bounds__(32 * WARPS, BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    if (threadIdx.x == 0) {
        PTX("prefetch.tensormap [%0];", "l"(&args.image));
        EACH(stage, STAGES)
            barrier_init(AT(full[stage]), 1);
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    const bool is_loader = warp_number() == 0;
    Cursor cursor(args), loading = cursor;
    Weights weights;
    load_weights(args, weights, cursor.channel + threadIdx.x / 32 * 8);
    await_last_kernel();
    float columns[TABLE_ROOM][RUN];
    read_own_columns(args, cursor.channel + threadIdx.x % WARPS * 8, args.channels, columns);
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++)
        load_patch(args, loading, stage, is_loader);
    keep_own_channel(weights);

    const Offsets offsets;
    Sums sums = {};
    Ring<STAGES> ring;
#pragma unroll 1
    for (u32 parity = 0; !cursor.is_done(); cursor.next(args), ring.next(), parity ^= 1) {
        const bool ends_squares = cursor.turn >= cursor.first_ending;
        barrier_wait(AT(full[ring.stage]), ring.parity);
        add_patch(sums, weights, offsets, ring.stage, args.zero);
        if (ends_squares)
            share_sums(sums[0], parity);
        __syncthreads();
        load_patch(args, loading, ring.stage, is_loader);
        if (ends_squares)
            finish_squares(args, cursor, columns, parity);
    }
}
