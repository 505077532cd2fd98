#include "cuda/device/gpus.h"

#include <string.h>

#include "base/containers.h"

enum { BF16 = 1, FP8 = 2, WGMMA = 4, DEPENDENT_LAUNCH = 8, CLUSTERS = 16 };

typedef struct Generation {
    int capability;
    int shared_kilobytes;
    int fp32, fp16; /* dense operations of one multiprocessor in a clock */
    unsigned features;
    Card example;
} Generation;

/* From NVIDIA's programming guide and data sheets. A capability that has no row takes the one before it. */
static const Generation GENERATIONS[] = {
    {75, 64, 128, 1024, 0, {"Tesla T4", 40, 1590e6, 320e9}},
    {80, 163, 128, 2048, BF16, {"NVIDIA A100", 108, 1410e6, 2039e9}},
    {86, 99, 256, 1024, BF16, {"NVIDIA GeForce RTX 3090", 82, 1695e6, 936e9}},
    {87, 163, 256, 2048, BF16, {"Orin", 16, 1300e6, 205e9}},
    {89, 99, 256, 1024, BF16 | FP8, {"NVIDIA L40S", 142, 2520e6, 864e9}},
    {90, 227, 256, 4096, BF16 | FP8 | WGMMA | DEPENDENT_LAUNCH | CLUSTERS, {"NVIDIA H100", 132, 1830e6, 3352e9}},
    {100, 227, 256, 8192, BF16 | FP8 | DEPENDENT_LAUNCH | CLUSTERS, {"NVIDIA B200", 148, 1850e6, 7700e9}},
    {120, 99, 256, 1024, BF16 | FP8 | DEPENDENT_LAUNCH | CLUSTERS, {"NVIDIA GeForce RTX 5090", 170, 2407e6, 1792e9}},
};

static Rates rates_of(const Generation *generation, const Card *card)
{
    const double clocks = card->hertz * card->multiprocessors, fp16 = clocks * generation->fp16;
    /* kiln sums in FP32, which GeForce cards do at half their rate. */
    const double floats = strstr(card->name, "GeForce") ? fp16 / 2 : fp16;
    return (Rates){.fp32 = clocks * generation->fp32,
                   .tf32 = generation->features & BF16 ? floats / 2 : clocks * generation->fp32,
                   .fp16 = floats,
                   .fp8 = generation->features & FP8 ? 2 * floats : floats,
                   .int8 = 2 * fp16,
                   .bytes = card->bytes_a_second};
}

Hardware gpu_hardware(int capability, const char *target, const Card *card)
{
    const Generation *generation = GENERATIONS;
    while (generation + 1 < GENERATIONS + COUNT_OF(GENERATIONS) && generation[1].capability <= capability)
        generation++;
    card = card ? card : &generation->example;
    /* What a block holds in shared memory and in half of its registers, for each block of a cluster. */
    const int resident_bytes = (generation->shared_kilobytes + 128) << 10;
    return (Hardware){.target = target,
                      .name = card->name,
                      .multiprocessors = card->multiprocessors,
                      .shared_bytes = generation->shared_kilobytes << 10,
                      .hertz = card->hertz,
                      .rates = rates_of(generation, card),
                      .reads_packed = true,
                      .has_wgmma = generation->features & WGMMA,
                      .has_bf16 = generation->features & BF16,
                      .has_fp8 = generation->features & FP8,
                      .pairs_columns = true,
                      .has_dependent_launch = generation->features & DEPENDENT_LAUNCH,
                      .has_phases = true,
                      .has_clusters = generation->features & CLUSTERS,
                      .most_recurrent_bytes = resident_bytes * (generation->features & CLUSTERS ? 8 : 1)};
}
