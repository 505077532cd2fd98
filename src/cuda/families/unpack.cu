/* Expands packed weights, for a product of many rows. A warp takes a tile, and a thread eight codes of some of its
 * rows. Generated: THREADS, and what packed_codes.cuh needs. */
#include "packed_codes.cuh"

constexpr int LANES_A_ROW = STEP / 8, ROWS_AT_ONCE = 32 / LANES_A_ROW, TURNS = 8 / ROWS_AT_ONCE;
constexpr int ROW_BYTES = TILE_BYTES / 16, OWN_BYTES = ROW_BYTES / LANES_A_ROW;

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const Index number = Index(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    const u32 first_row = threadIdx.x % 32 / LANES_A_ROW, eight = threadIdx.x % LANES_A_ROW;
    allow_next_kernel();
    Index tile = min(number, args.tiles - 1);
    const char *own_codes = args.codes + i64(tile) * TILE_BYTES + first_row * ROW_BYTES + eight * OWN_BYTES;
    const Index place = peel(tile, args.steps) * STEP + 8 * eight;
    Index block = place;
    peel(block, args.block);
    const char *own_parameters =
        args.parameters + ((i64(tile) * args.blocks + block) * 8 + first_row) * PARAMETER_BYTES;

    Piece<OWN_BYTES> codes[TURNS][2];
    Piece<PARAMETER_BYTES> parameters[TURNS];
    EACH(turn, TURNS) {
        parameters[turn] = global<Piece<PARAMETER_BYTES>>(own_parameters + turn * ROWS_AT_ONCE * PARAMETER_BYTES);
        EACH(half, 2)
            codes[turn][half] = global<Piece<OWN_BYTES>>(own_codes + (turn * ROWS_AT_ONCE + 8 * half) * ROW_BYTES);
    }
    await_last_kernel();
    if (number >= args.tiles)
        return;
    EACH(turn, TURNS)
        EACH(half, 2) {
            const Decoder decoder = decoder_of(parameters[turn], half);
            Piece<16> weights;
            EACH(pair, 4)
                weights.words[pair] = decoder.weights(codes[turn][half].words, pair);
            const i64 row = i64(tile) * 16 + 8 * half + turn * ROWS_AT_ONCE + first_row;
            global<Piece<16>>(args.weights + (row * args.steps.size * STEP + place) * SIZE<In>) = weights;
        }
}
