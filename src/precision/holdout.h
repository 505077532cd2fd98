/* Dealing the data out, so that the samples that judge a model are not the ones that it was fitted to. */
#pragma once

#include "measure/samples.h"

/* Scales from fewer samples than this are a guess. */
enum { FEWEST_SAMPLES = 8 };

/* What one reading of the data shows. */
typedef struct Inventory {
    const Samples *samples;
    int64_t sample_count;
    int64_t different_count; /* of samples, up to FEWEST_SAMPLES */
    bool has_nan;
    int64_t *rows; /* by batch, as are the next two */
    uint64_t *hashes;
    int *originals; /* the first batch that has the same contents */
    Table by_hash;
} Inventory;

Status take_inventory(Arena *arena, const Samples *samples, const Reporter *reporter, Inventory *inventory, Error *err);
/* Whether most of the batches of `other` are among the inventory's. */
bool inventory_repeats(const Inventory *inventory, const Inventory *other);

typedef struct Shares {
    double held_out;
    double trial;        /* for choices that the calibration's own samples would flatter */
    bool keeps_batches;  /* whole, since something is matched to them by name */
    int64_t fewest_rows; /* in a part of a batch */
} Shares;

/* With no trial, for a model that will run as `shipping` says. `saved_outputs` are the reference's, or null. */
Shares shares_with(double held_out, const char *saved_outputs, const Model *model, const EngineOptions *shipping);

typedef struct DataSplit {
    Samples calibration, trial, held_out;
    Samples choosing;                                       /* the first two together */
    int64_t calibration_count, trial_count, held_out_count; /* of samples */
    const char *obstacle;                                   /* why all of the data calibrates after all; may be null */
} DataSplit;

/* All of the data calibrates. */
DataSplit whole_split(const Inventory *inventory, const char *obstacle);
/* Deals out batches, or the rows of a few large ones. The same data always gives the same split. */
Status split_data(Arena *arena, const Inventory *inventory, const Shares *shares, const EngineOptions *options,
                  DataSplit *split, Error *err);
