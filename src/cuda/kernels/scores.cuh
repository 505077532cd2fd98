/* From the product of a query and a key to its score, as primitives/attention.h defines it.
 *
 * Generated: args.keys, .chunk_shift, .scale, .cap and .outside; HAS_CAP, BAND_DROPS_PRODUCT, BAND_DROPS_MASK,
 * ZEROES_HIDDEN_ROWS and ZEROES_NAN_ROWS, as the form has them;
 *   HAS_WHOLE_TILES  no key is past the last
 *   ROUNDS_CAP       the quick tanh will do
 * and for each part HAS_MASK, HAS_BIAS and so on, with a struct (Masks, Biases...) that says where its elements lie:
 * row(args, head, query) is an address, and offset(args, key) counts from there. If ADDS_UP, the offset of a
 * key is that of its tile's and lane's first, plus that of the rest. */
#pragma once

constexpr bool HAS_MASKS = HAS_MASK || HAS_KEEP || HAS_BAND;

/* Where a part has its element for the key `key + ahead`, or for `last` if that is less. `ahead` is a constant. */
template <class Part>
DEVICE const char *address_in(const Arguments &args, Index head, Index query, Index key, int ahead, Index last)
{
    constexpr int BYTES = SIZE<typename Part::Type>;
    const char *row = Part::row(args, head, query);
    asm("" : "+l"(row)); /* or the compiler would take the sum apart, and add it up again for each key */
    if constexpr (Part::ADDS_UP)
        return row + i64(Part::offset(args, key)) * BYTES + i64(Part::offset(args, ahead)) * BYTES;
    return row + i64(Part::offset(args, min(key + ahead, last))) * BYTES;
}

/* What a part has for N keys from `key + ahead` on, or `absent` if there is no such part. A pair starts at an even key,
 * and may lie past the last. */
template <class Part, int N>
DEVICE void read_part(float (&to)[N], const Arguments &args, Index head, Index query, Index key, int ahead,
                      float absent)
{
    if constexpr (IS_SAME<Part, void>) {
        EACH(i, N)
            to[i] = absent;
    } else if constexpr (N == 2 && Part::LIES_IN_PAIRS) {
        const auto pair =
            load_run<typename Part::Type, 2>(address_in<Part>(args, head, query, key, ahead, args.keys - 2), 0);
        EACH(i, N)
            to[i] = pair[i];
    } else {
        EACH(i, N)
            to[i] = load<typename Part::Type>(
                address_in<Part>(args, head, query, key, ahead + (Part::REPEATS_IN_PAIRS ? 0 : i), args.keys - 1), 0);
    }
}

template <int N> struct Mask {
    bool keeps[N];
    float added[N];
};

template <int N, class Band = Bands>
DEVICE Mask<N> mask_at(const Arguments &args, Index head, Index query, Index key, int ahead = 0)
{
    Mask<N> mask;
    float keeps[N];
    read_part<Keeps>(keeps, args, head, query, key, ahead, 1);
    read_part<Masks>(mask.added, args, head, query, key, ahead, -0.0F);
    EACH(i, N)
        mask.keeps[i] = keeps[i] != 0;
    if constexpr (!IS_SAME<Band, void>) {
        const char *band = Band::row(args, head, query);
        const int first = load<I32>(band, 0), end = load<I32>(band, Band::offset(args, 1));
        EACH(i, N) {
            const bool is_inside = is_below(key + ahead + i - first, max(end - first, 0));
            mask.keeps[i] &= is_inside | !BAND_DROPS_PRODUCT;
            mask.added[i] = is_inside ? mask.added[i] : BAND_DROPS_MASK ? args.outside : mask.added[i] + args.outside;
        }
    }
    return mask;
}

/* Turns N products of a query and keys into what the masks then take. */
template <int N>
DEVICE void add_biases(float *scores, const Arguments &args, Index head, Index query, Index key, int ahead = 0)
{
    float first[N], second[N];
    read_part<Biases>(first, args, head, query, key, ahead, -0.0F);
    read_part<SecondBiases>(second, args, head, query, key, ahead, -0.0F);
    EACH(i, N) {
        const float scaled = scores[i] * args.scale;
        const float capped = !HAS_CAP ? scaled : args.cap * (ROUNDS_CAP ? scalar::quick_tanh(scaled) : tanhf(scaled));
        scores[i] = capped + first[i] + second[i];
    }
}

template <int N>
DEVICE void add_masks(float *scores, const Arguments &args, Index head, Index query, Index key, int ahead = 0)
{
    const Mask<N> mask = mask_at<N>(args, head, query, key, ahead);
    EACH(i, N)
        scores[i] = (mask.keeps[i] ? scores[i] : 0) + mask.added[i];
}

DEVICE float masked_score(const Arguments &args, Index head, Index query, Index key, float product)
{
    add_biases<1>(&product, args, head, query, key);
    add_masks<1>(&product, args, head, query, key);
    return product;
}

/* By the sum of its weights. */
DEVICE bool is_zero_row(float total)
{
    return ZEROES_NAN_ROWS ? !(total > 0) : ZEROES_HIDDEN_ROWS && total == 0;
}

struct alignas(16) Sight {
    int first, end;
    u32 seen, marked;
};

template <class Survey = Sights> DEVICE Sight sight_of(const Arguments &args, Index head, Index query)
{
    if constexpr (IS_SAME<Survey, void>)
        return {0, int(args.keys), ~0U, HAS_MASKS ? ~0U : 0};
    else
        return global<Sight>(Survey::row(args, head, query));
}

template <class T, class Combine> DEVICE T across_warp(T value, Combine combine)
{
    EACH(bit, 5)
        value = combine(value, __shfl_xor_sync(~0U, value, 1 << bit));
    return value;
}

/* Unlike a shuffle, the instruction of Ampere and later tells ptxas that the result is the same in all lanes. */
#if __CUDA_ARCH__ >= 800
#define WARP_REDUCTION(name, T, intrinsic, expression) \
    DEVICE T name(T x)                                 \
    {                                                  \
        return intrinsic(~0U, x);                      \
    }
#else
#define WARP_REDUCTION(name, T, intrinsic, expression)              \
    DEVICE T name(T x)                                              \
    {                                                               \
        return across_warp(x, [](T a, T b) { return expression; }); \
    }
#endif
WARP_REDUCTION(least_in_warp, int, __reduce_min_sync, min(a, b))
WARP_REDUCTION(most_in_warp, int, __reduce_max_sync, max(a, b))
WARP_REDUCTION(bits_in_warp, u32, __reduce_or_sync, a | b)

/* What any of the warp's lanes sees. */
DEVICE Sight joined_across_warp(const Sight &sight)
{
    return {least_in_warp(sight.first), most_in_warp(sight.end), bits_in_warp(sight.seen), bits_in_warp(sight.marked)};
}
