/* The user's own score: a command that is given a folder of outputs, and prints a number. Higher is better. */
#pragma once

#include "base/report.h"
#include "measure/comparison.h"

Status run_score(Arena *arena, const char *command, const char *folder, const Reporter *reporter, double *score,
                 Error *err);
/* Adds the scores to a verdict and to its report. */
void weigh_scores(Arena *arena, double reference, double candidate, const Limits *limits, Verdict *verdict);
