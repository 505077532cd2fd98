/* A block's way through attention. An item is a tile of one head's queries, and a step is a tile of its keys. Steps in
 * which no query of the item sees a key are left out.
 *
 * Generated: scores.cuh, args.items, .query_tiles, .mirror, .section_heads and .last_section, and
 *   QUERIES, KEYS  how many a block takes at a time
 *   SLICES         the items among which the columns of wide values are divided
 *   LONGEST_FIRST  later queries may see more keys */
#pragma once

enum : u32 {
    IS_FIRST = 1, /* of its item */
    IS_LAST = 2,
    IS_EDGE = 4,   /* some query's sight starts or ends in it */
    IS_MARKED = 8, /* the masks must be read */
    IS_DONE = 16,  /* there are no more steps */
    SLICE_SHIFT = 8,
};

struct alignas(16) Step {
    u32 head, first_query, tile, flags;

    DEVICE Index first_key() const
    {
        return tile * KEYS;
    }
    DEVICE u32 slice() const
    {
        return SLICES > 1 ? flags >> SLICE_SHIFT : 0;
    }
};

/* Under a causal mask the items differ in length. Blocks take them back and forth, in an order in which the lengths
 * rise and fall steadily and end with the shortest, so all blocks get about the same. A section is as many heads as L2
 * has room for. */
DEVICE Step item_of_round(const Arguments &args, u32 round)
{
    const bool goes_back = LONGEST_FIRST && round % 2;
    Index number = Index(round) * gridDim.x + (goes_back ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (number >= args.items)
        return {0, 0, 0, IS_DONE};
    if constexpr (!LONGEST_FIRST)
        number = mirrored(number, args.mirror);
    const u32 slice = number % SLICES;
    number /= SLICES;
    const Index within = LONGEST_FIRST ? peel(number, args.section_heads) : 0;
    Index tile = peel(number, args.query_tiles);
    if constexpr (LONGEST_FIRST) {
        tile = (args.last_section - number) % 2 ? tile : args.query_tiles.size - 1 - tile;
        number = number * args.section_heads.size + within;
    }
    return {u32(number), u32(tile) * QUERIES, 0, slice << SLICE_SHIFT};
}

/* All lanes of a warp use it together. */
struct KeyWalk {
    Step step;
    u32 round = 0;
    Sight outer;                /* what any query of the item sees */
    int inner_first, inner_end; /* what all of them see */

    DEVICE explicit KeyWalk(const Arguments &args)
    {
        begin_item(args);
    }

    DEVICE void advance(const Arguments &args)
    {
        if (step.flags & IS_LAST) {
            round++;
            begin_item(args);
            return;
        }
        step.tile++;
        while (HAS_SURVEY && !is_last(args) && !(chunks(args) & outer.seen))
            step.tile++;
        classify(args, step.slice() << SLICE_SHIFT);
    }

  private:
    DEVICE bool is_last(const Arguments &args) const
    {
        return step.first_key() + KEYS >= (HAS_SURVEY ? outer.end : args.keys);
    }

    DEVICE u32 chunks(const Arguments &args) const
    {
        const int last = min(step.first_key() + KEYS, args.keys) - 1;
        return (2U << (last >> args.chunk_shift)) - (1U << (step.first_key() >> args.chunk_shift));
    }

    DEVICE void classify(const Arguments &args, u32 flags)
    {
        step.flags = flags | (is_last(args) ? IS_LAST : 0);
        if constexpr (HAS_SURVEY) {
            step.flags |= step.first_key() < inner_first || step.first_key() + KEYS > inner_end ? IS_EDGE : 0;
            step.flags |= chunks(args) & outer.marked ? IS_MARKED : 0;
        } else if constexpr (HAS_MASKS) {
            step.flags |= IS_MARKED;
        }
    }

    DEVICE void look(const Arguments &args)
    {
        outer = {int(args.keys), 0};
        inner_first = 0, inner_end = args.keys;
#pragma unroll 2 /* the loader has few registers */
        for (int i = 0; i < QUERIES / 32; i++) {
            const Index query = min(Index(step.first_query + 32 * i + threadIdx.x % 32), args.queries - 1);
            const Sight own = sight_of(args, step.head, query);
            outer = {min(outer.first, own.first), max(outer.end, own.end), outer.seen | own.seen,
                     outer.marked | own.marked};
            inner_first = max(inner_first, own.first), inner_end = min(inner_end, own.end);
        }
        outer = joined_across_warp(outer);
        inner_first = most_in_warp(inner_first);
        inner_end = least_in_warp(inner_end);
        step.tile = outer.first < outer.end ? outer.first / KEYS : 0; /* an item that sees nothing still has a result */
    }

    DEVICE void begin_item(const Arguments &args)
    {
        step = item_of_round(args, round);
        if (step.flags & IS_DONE)
            return;
        if constexpr (HAS_SURVEY)
            look(args);
        classify(args, step.flags | IS_FIRST);
    }
};
