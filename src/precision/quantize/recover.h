/* Winning accuracy back after quantizing, with no labels: each layer learns to give the float model's result from the
 * inputs that it really gets. */
#pragma once

#include "precision/holdout.h"

/* In place. `model` is `original` with Q/DQ, and its weights are still floats. */
Status recover(Model *model, const Model *original, const DataSplit *split, const EngineOptions *options, Error *err);
